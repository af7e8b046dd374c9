// An OpenMP runtime's threads, borrowed. After each of its own operations a library leaves them
// spinning for milliseconds: workers of ours would fight them for the cores, and lose.
#pragma once

namespace xplinear {

// Borrows the team of the runtime that this loaded library is linked with. False if it has none.
bool borrow_team(const char* library_path);

bool has_team();

// Calls `body(context, member)` on each of `size` threads. The caller is member 0.
void run_on_team(int size, void (*body)(void*, int), void* context);

}  // namespace xplinear
