// bcryptprimitives.dll, which Wine 8 lacks. Modules written in Rust, such as safetensors and
// polars, do not load without it.
#include <cstddef>

extern "C" {
unsigned char SystemFunction036(void* bytes, unsigned long count);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* bytes, std::size_t count) {
  return SystemFunction036(bytes, static_cast<unsigned long>(count));
}
}
