// What a kernel's library calls in the emulator's runtime, and what the runtime's own two halves share.
#pragma once

#pragma GCC visibility push(default)
namespace emu {

using Bits = unsigned long long;

struct Index {
    unsigned x, y, z;
};

// None of these changes during a thread's life, which is all that a kernel can see.
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] Index block_dim();
[[gnu::const]] Index grid_dim();
[[gnu::const]] int lane();

// Waits for the block. Returns how many threads gave a true predicate.
int barrier(int line, bool predicate);

// Waits for the lanes in `mask`. Only `sync` orders memory accesses.
enum class WarpOp { sync, shuffle, ballot, match };
Bits meet(WarpOp op, unsigned mask, Bits value, int source_lane);

// Nothing is ever preempted, so a load and a store with no wait in between are one atomic step.
Bits atomic_load(const void* address, int size);
void atomic_store(void* address, int size, Bits value);

constexpr int max_dynamic_shared = 48 * 1024;
extern char dynamic_shared[max_dynamic_shared];

// Ends the launch. `where` is an address in the kernel's code.
[[noreturn, gnu::format(printf, 2, 3)]] void fail(const void* where, const char* format, ...);

// An array argument. The layouts of this and of Launch are repeated in host_compiler.py.
struct Extent {
    char* begin;
    long size;
    int granule;  // the smallest piece that two threads may not share
    int writable;
    int argument;
};

struct Launch {
    void (*kernel)(void** arguments);
    char* (*shared_anchor)();
    void** arguments;
    const Extent* extents;
    int extent_count;
    Index grid, block;
    int shared_bytes;
    int flush_subnormals;
    long order;  // 0 is forward, -1 is reverse, and anything else seeds a shuffle
    long failed_at;
    char message[512];
};

}  // namespace emu
#pragma GCC visibility pop
