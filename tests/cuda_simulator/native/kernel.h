// What a kernel translated from PTX may use. It includes no header, since it is compiled once for
// each of several hundred kernels.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

// PTX gives a register its type anew in each instruction. The host must be little-endian.
typedef union {
  u64 u64;
  u32 u32;
  u16 u16;
  u8 u8;
  s64 s64;
  s32 s32;
  s16 s16;
  s8 s8;
  f64 f64;
  f32 f32;
} Register;

typedef struct {
  u32 x, y, z;
} Dim3;

typedef enum { RUNNABLE, WAITS_FOR_WARP, WAITS_FOR_BLOCK, EXITED } State;

typedef struct {
  Dim3 tid, ntid, ctaid, nctaid;  // as PTX names them
  u32 laneid;
  void** parameters;
  Register* registers;
  char* local_memory;
  int resume_at;  // the number of the wait that it last reached; 0 at the start
  // While it waits for its warp: for which lanes, and whose `offered` becomes its `received`.
  u32 lane_mask, source_lane, offered, received;
} Thread;

// A kernel runs one thread until that exits or must wait for others.
typedef struct {
  State (*run)(Thread*);
  const u8* tables;  // constants of its own, which it reads as global memory
  u64 table_bytes, registers, local_bytes, static_shared_bytes;
  int ever_waits;
} Kernel;

// device.c
extern char ptx_shared_memory[];
void ptx_fault(const char* message) __attribute__((noreturn));
// Each turns an address of its state space into a pointer, or faults.
void* ptx_global(u64 address, u64 bytes);
void* ptx_shared(u64 address, u64 bytes);
void* ptx_unchecked(u64 address, u64 bytes);

// arithmetic.c
typedef enum { ROUND_rn, ROUND_rz, ROUND_rm, ROUND_rp } Rounding;
void ptx_set_rounding(Rounding rounding);
f32 ptx_flush_f32(f32 x);
f64 ptx_flush_f64(f64 x);
f64 ptx_saturate(f64 x);
f64 ptx_from_f16(u16 bits);
f64 ptx_from_bf16(u16 bits);
u16 ptx_to_f16(f64 x);
u16 ptx_to_bf16(f64 x);
u64 ptx_to_integer(f64 x, int width, int is_signed);
u64 ptx_extract_bits(u64 x, u8 start, u8 length, int width, int is_signed);
u64 ptx_insert_bits(u64 field, u64 x, u8 start, u8 length);
u32 ptx_permute_bytes(u32 low, u32 high, u32 selectors);
typedef enum { SHUFFLE_up, SHUFFLE_down, SHUFFLE_bfly, SHUFFLE_idx } Shuffle;
int ptx_shuffle_source(Shuffle mode, int lane, int offset, int bounds);
