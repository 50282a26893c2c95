// Finds accesses to shared memory that no barrier orders, whichever way the warps happened to run.
//
// Every thread has a vector clock. The kernels are compiled with -fsanitize=thread, whose hooks report each
// access; `races.cpp` stands in for that sanitizer's library, which cannot be loaded into a running Python.
#pragma once

#include <stddef.h>

namespace races {

// `threads` in all, in clusters of `per_cluster`, on `bytes` of shared memory.
void start(int threads, int per_cluster, const char* shared, size_t bytes);
void switch_to(int thread);
void access(const void* address, size_t bytes, bool writes);

// What a thread did before it released `token` comes before all that follows an `acquire` of that token.
void release(const void* token);
void acquire(const void* token);

// Whether there was a race since `start`. The first is described on standard error.
bool finish();

}  // namespace races
