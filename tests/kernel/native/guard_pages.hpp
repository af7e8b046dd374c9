// Whole pages of memory between two that fault when they are touched.
#pragma once

#include <cstddef>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

inline std::size_t page_bytes() { return 4096; }

inline char* map_guarded(std::size_t bytes) {
  void* all = VirtualAlloc(nullptr, bytes + 2 * page_bytes(), MEM_RESERVE, PAGE_NOACCESS);
  char* inner = static_cast<char*>(all) + page_bytes();
  if (bytes) VirtualAlloc(inner, bytes, MEM_COMMIT, PAGE_READWRITE);
  return inner;
}

inline void unmap_guarded(char* inner, std::size_t) {
  VirtualFree(inner - page_bytes(), 0, MEM_RELEASE);
}

#else
#include <sys/mman.h>
#include <unistd.h>

inline std::size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

inline char* map_guarded(std::size_t bytes) {
  void* all = mmap(nullptr, bytes + 2 * page_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  char* inner = static_cast<char*>(all) + page_bytes();
  mprotect(inner, bytes, PROT_READ | PROT_WRITE);
  return inner;
}

inline void unmap_guarded(char* inner, std::size_t bytes) {
  munmap(inner - page_bytes(), bytes + 2 * page_bytes());
}

#endif
