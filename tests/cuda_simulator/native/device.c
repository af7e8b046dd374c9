// The simulated devices: their memory, and the running of a grid on the calling thread.
//
// CuPy frees memory and handles while Python shuts down, when no Python callback can run. So the
// runtime functions that it needs for that are here too.
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { WARP_SIZE = 32, MOST_THREADS = 1024, SHARED_BYTES = 48 * 1024, ALIGNMENT = 256 };
enum { PINNED_HOST = -1, NO_OWNER = -2 };  // owners of memory, besides the devices
enum { POISON = 0xFF };  // NaN in every floating type, so that reading unwritten memory shows

// Guards all below that is not thread-local. One grid runs at a time.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local int current_device;

int simulator_get_device(int* device) { return *device = current_device, 0; }
int simulator_set_device(int device) { return current_device = device, 0; }
int simulator_succeed(void) { return 0; }

// Memory

typedef struct Allocation {
  u64 address, bytes;
  int owner;
  struct Allocation* next;
} Allocation;

static Allocation* allocations;

// What it finds moves to the front, so the few arrays of a running kernel are found at once.
static Allocation* find(u64 address, u64 bytes) {
  for (Allocation** link = &allocations; *link; link = &(*link)->next) {
    Allocation* found = *link;
    if (address - found->address < found->bytes &&
        bytes <= found->bytes - (address - found->address)) {
      *link = found->next;
      found->next = allocations;
      return allocations = found;
    }
  }
  return NULL;
}

void* simulator_allocate(u64 bytes, int owner) {
  // The slack keeps an access just past the end from landing in a neighbour.
  void* memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT);
  if (!memory) return NULL;
  memset(memory, POISON, bytes);
  Allocation* allocation = malloc(sizeof *allocation);
  pthread_mutex_lock(&lock);
  *allocation = (Allocation){(u64)memory, bytes, owner, allocations};
  allocations = allocation;
  pthread_mutex_unlock(&lock);
  return memory;
}

int simulator_free(void* memory) {
  pthread_mutex_lock(&lock);
  Allocation* found = find((u64)memory, 1);
  if (found) allocations = found->next;
  pthread_mutex_unlock(&lock);
  if (found) free((void*)found->address);
  free(found);
  return memory && !found;
}

int simulator_owner(u64 address, u64 bytes) {
  pthread_mutex_lock(&lock);
  Allocation* found = find(address, bytes);
  int owner = found ? found->owner : NO_OWNER;
  pthread_mutex_unlock(&lock);
  return owner;
}

// What a running kernel calls

static jmp_buf on_fault;
static const char* fault;
static const Kernel* running;
static u64 shared_bytes_in_use;
_Alignas(ALIGNMENT) char ptx_shared_memory[SHARED_BYTES];

void ptx_fault(const char* message) {
  fault = message;
  longjmp(on_fault, 1);
}

void* ptx_unchecked(u64 address, u64 bytes) {
  if (address & (bytes - 1)) ptx_fault("a misaligned address");
  return (void*)address;
}

void* ptx_global(u64 address, u64 bytes) {
  if (address - (u64)running->tables < running->table_bytes) return ptx_unchecked(address, bytes);
  Allocation* found = find(address, bytes);
  if (!found) ptx_fault("an access outside every allocation");
  if (found->owner != current_device && found->owner != PINNED_HOST)
    ptx_fault("an access to another device's memory");
  return ptx_unchecked(address, bytes);
}

void* ptx_shared(u64 address, u64 bytes) {
  u64 offset = (u32)address;  // it may come from a 32-bit register
  if (offset + bytes > shared_bytes_in_use) ptx_fault("an access outside shared memory");
  return ptx_unchecked((u64)ptx_shared_memory + offset, bytes);
}

// Running a grid

static Thread threads[MOST_THREADS];
static State states[MOST_THREADS];

// Let those threads go on whose lanes have all arrived, with the values that they exchange.
static int release_warp(int first, int size) {
  u32 absent = 0;
  for (int lane = 0; lane < size; ++lane)
    absent |= (u32)(states[first + lane] == WAITS_FOR_BLOCK) << lane;
  int released = 0;
  for (int index = first; index < first + size; ++index) {
    Thread* thread = &threads[index];
    if (states[index] != WAITS_FOR_WARP || (thread->lane_mask & absent)) continue;
    thread->received = threads[first + thread->source_lane].offered;
    states[index] = RUNNABLE;
    ++released;
  }
  return released;
}

// Once no thread can run: wake some, and say whether any is left.
static int release(int count) {
  int released = 0;
  for (int first = 0; first < count; first += WARP_SIZE)
    released += release_warp(first, count - first < WARP_SIZE ? count - first : WARP_SIZE);
  if (released) return 1;
  for (int index = 0; index < count; ++index) {
    if (states[index] == WAITS_FOR_WARP) ptx_fault("a deadlock between a warp and a barrier");
    if (states[index] == WAITS_FOR_BLOCK) states[index] = RUNNABLE, ++released;
  }
  return released;
}

static void run_block(const Kernel* kernel, Dim3 position, int count) {
  memset(ptx_shared_memory, POISON, shared_bytes_in_use);
  for (int index = 0; index < count; ++index) {
    threads[index].ctaid = position;
    threads[index].resume_at = 0;
    states[index] = RUNNABLE;
  }
  do {
    for (int index = 0; index < count; ++index)
      if (states[index] == RUNNABLE) states[index] = kernel->run(&threads[index]);
  } while (kernel->ever_waits && release(count));
}

static Dim3 position_in(Dim3 extent, u64 index) {
  return (Dim3){index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

// Returns what went wrong, or null. The caller has checked the grid and the block.
const char* simulator_launch(const Kernel* kernel, Dim3 grid, Dim3 block, u64 dynamic_shared_bytes,
                             void** parameters) {
  if (kernel->static_shared_bytes + dynamic_shared_bytes > SHARED_BYTES)
    return "more than 48 KiB of shared memory";
  int count = block.x * block.y * block.z;
  // A frame is local memory, then registers. Threads that never wait take turns with one frame.
  u64 frame_bytes = (kernel->local_bytes + kernel->registers * sizeof(Register) + 64) / 64 * 64;
  u64 stride = kernel->ever_waits ? frame_bytes : 0;
  char* frames = aligned_alloc(64, frame_bytes + stride * count);
  pthread_mutex_lock(&lock);
  for (int index = 0; index < count; ++index) {
    char* frame = frames + index * stride;
    threads[index] = (Thread){.tid = position_in(block, index),
                              .ntid = block,
                              .nctaid = grid,
                              .laneid = index % WARP_SIZE,
                              .parameters = parameters,
                              .local_memory = frame,
                              .registers = (Register*)(frame + kernel->local_bytes)};
  }
  shared_bytes_in_use = kernel->static_shared_bytes + dynamic_shared_bytes;
  running = kernel;
  fault = NULL;
  if (!setjmp(on_fault))
    for (u64 index = 0; index < (u64)grid.x * grid.y * grid.z; ++index)
      run_block(kernel, position_in(grid, index), count);
  const char* outcome = fault;
  pthread_mutex_unlock(&lock);
  free(frames);
  return outcome;
}
