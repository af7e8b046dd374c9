// An OpenMP runtime's threads, borrowed. After each of its own operations a library leaves them
// spinning for milliseconds: workers of ours would fight them for the cores, and lose.
#pragma once

namespace xplinear {

// Borrows the team of the runtime that this loaded library is linked with. False if it has none.
bool borrow_team(const char* library_path);

bool has_team();

// Whether the calling thread's team waits for its next job by spinning. Each thread has a team of
// its own, and GNU's runtime lets them all sleep at once if together they outnumber the CPUs.
bool team_spins(int size);

// Calls `body(context, member)` on each of `size` threads. The caller is member 0.
void run_on_team(int size, void (*body)(void*, int), void* context);

}  // namespace xplinear
