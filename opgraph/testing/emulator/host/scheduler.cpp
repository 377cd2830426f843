// Runs a grid, one block at a time. A thread is a fiber, which runs until it ends or must wait for others.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <new>
#include <typeinfo>

#include "checker.h"

namespace emu {

Running running;

namespace {

constexpr int max_threads = 1024;
constexpr long guard_size = 64 * 1024;

enum class State { fresh, ready, at_barrier, at_warp_op, done };

// A place to jump to. The builtins save three words, where swapcontext makes a system call.
// Functions that use them are `noipa`: a caller must not assume which registers survive.
using Context = void* [5];

struct Thread {
    char* stack;
    Context start, resume;
    State state;
    int line;
    WarpOp op;
    unsigned mask;
    int source_lane;
    Bits value, result;
};

Thread threads[max_threads];
int thread_count;
Launch* launch;
Index block;
Context scheduler, caller;
Bits random_state;

[[noreturn, gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

Bits wait(State state) {
    Thread& self = threads[running.id];
    self.state = state;
    switch_to(self.resume, scheduler);
    return self.result;
}

// The bottom of a fiber. Every thread starts by a jump into it, so a failed launch leaves nothing to clean up.
void fiber(int id) {
    if (__builtin_setjmp(threads[id].start)) {
        launch->kernel(launch->arguments);
        threads[running.id].state = State::done;
    }
    jump(scheduler);
}

[[gnu::noipa]] void create_fiber(int id) {
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* mapping = mmap(nullptr, guard_size + stack_size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mprotect(mapping, guard_size, PROT_NONE);
    threads[id].stack = static_cast<char*>(mapping) + guard_size;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = threads[id].stack;
    context.uc_stack.ss_size = stack_size;
    makecontext(&context, reinterpret_cast<void (*)()>(fiber), 1, id);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Visits 0 to count - 1 in the launch's order. A random one steps by a prime above any count, from a random start.
template <class Visit> void in_order(long count, Visit visit) {
    constexpr long primes[] = {(1L << 61) - 1, 1000000000000000003, 999999999999999989, 4611686018427387847};
    long at = 0, step = 1;
    if (launch->order == -1) {
        at = step = count - 1;
    } else if (launch->order) {
        random_state = random_state * 6364136223846793005 + 1442695040888963407;
        at = (random_state >> 33) % count;
        step = primes[random_state >> 31 & 3] % count;
    }
    for (long i = 0; i < count; ++i, at = at + step - (at + step >= count ? count : 0)) visit(at);
}

Index unflatten(long id, Index dim) {
    return {unsigned(id % dim.x), unsigned(id / dim.x % dim.y), unsigned(id / dim.x / dim.y)};
}

template <class Visit> void each_lane(unsigned lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

Bits answer(const Thread* warp, int lane, unsigned present) {
    const Thread& self = warp[lane];
    if (self.op == WarpOp::shuffle) {
        if (present >> self.source_lane & 1) return warp[self.source_lane].value;
        running.id = &self - threads;
        fail(nullptr, "shuffle from lane %d, which has exited or is not in the mask", self.source_lane);
    }
    unsigned lanes = 0;
    each_lane(present, [&](int other) {
        lanes |= unsigned(warp[other].value == (self.op == WarpOp::match ? self.value : 1)) << other;
    });
    return lanes;
}

// Lets each group of lanes go on whose living members all wait at the same operation.
bool release_lanes(int index, int width) {
    Thread* warp = threads + 32 * index;
    unsigned alive = 0, released = 0;
    for (int lane = 0; lane < width; ++lane) alive |= unsigned(warp[lane].state != State::done) << lane;
    each_lane(alive, [&](int lane) {
        const Thread& first = warp[lane];
        if (first.state != State::at_warp_op) return;
        unsigned present = first.mask & alive;
        bool complete = true;
        each_lane(present, [&](int other) {
            const Thread& peer = warp[other];
            complete &= peer.state == State::at_warp_op && peer.op == first.op && peer.mask == first.mask;
        });
        if (!complete) return;
        if (first.op == WarpOp::sync) checker::lanes_met(index, present);
        each_lane(present, [&](int other) {
            warp[other].result = answer(warp, other, present);
            warp[other].state = State::ready;
        });
        released |= present;
    });
    return released;
}

// A warp goes as far as it can before the next starts, which is the order least kind to a missing barrier.
void run_warp(int index) {
    int width = thread_count - 32 * index < 32 ? thread_count - 32 * index : 32;
    do {
        in_order(width, [&](int lane) {
            int id = 32 * index + lane;
            Thread& thread = threads[id];
            if (thread.state != State::fresh && thread.state != State::ready) return;
            running = {id, thread.stack};
            switch_to(scheduler, thread.state == State::fresh ? thread.start : thread.resume);
        });
    } while (release_lanes(index, width));
}

// Called when no thread can go on by itself. Returns false once they have all ended.
bool release_barrier() {
    const Thread* waiter = nullptr;
    int votes = 0;
    for (int id = 0; id < thread_count; ++id) {
        running.id = id;
        if (threads[id].state == State::at_warp_op)
            fail(nullptr, "deadlock: not all lanes of mask 0x%08x reach this warp operation", threads[id].mask);
        if (threads[id].state == State::at_barrier && !waiter) waiter = &threads[id];
    }
    if (!waiter) return false;
    for (int id = 0; id < thread_count; ++id) {
        running.id = id;
        if (threads[id].state == State::done)
            fail(nullptr, "divergent barrier: exited while others wait at line %d", waiter->line);
        if (threads[id].line != waiter->line)
            fail(nullptr, "divergent barrier: waits at line %d, others at line %d", threads[id].line, waiter->line);
        votes += threads[id].value;
    }
    for (int id = 0; id < thread_count; ++id) threads[id].result = votes, threads[id].state = State::ready;
    checker::block_met();
    return true;
}

[[gnu::noipa]] void run_grid() {
    const Index grid = launch->grid;
    in_order(long(grid.x) * grid.y * grid.z, [&](long id) {
        block = unflatten(id, grid);
        checker::begin_block();
        for (int id = 0; id < thread_count; ++id) threads[id].state = State::fresh;
        do in_order((thread_count + 31) / 32, run_warp);
        while (release_barrier());
    });
}

// Makes float32 arithmetic treat subnormals as zero, as -ftz=true does, for as long as it lives.
struct SubnormalFlush {
#ifdef __x86_64__
    unsigned saved = __builtin_ia32_stmxcsr();
    explicit SubnormalFlush(bool wanted) { __builtin_ia32_ldmxcsr(saved | (wanted ? 0x8040 : 0)); }
    ~SubnormalFlush() { __builtin_ia32_ldmxcsr(saved); }
#else
    explicit SubnormalFlush(bool) {}
#endif
};

}  // namespace

Index thread_index() { return unflatten(running.id, launch->block); }
Index block_index() { return block; }
Index block_dim() { return launch->block; }
Index grid_dim() { return launch->grid; }
int lane() { return running.id % 32; }

int barrier(int line, bool predicate) {
    threads[running.id].line = line;
    threads[running.id].value = predicate;
    return wait(State::at_barrier);
}

Bits meet(WarpOp op, unsigned mask, Bits value, int source_lane) {
    if (!(mask >> lane() & 1)) fail(__builtin_return_address(0), "lane %d is not in its own mask 0x%08x", lane(), mask);
    Thread& self = threads[running.id];
    self.op = op, self.mask = mask, self.value = value, self.source_lane = source_lane;
    return wait(State::at_warp_op);
}

void fail(const void* where, const char* format, ...) {
    char problem[384];
    va_list values;
    va_start(values, format);
    vsnprintf(problem, sizeof problem, format, values);
    va_end(values);
    snprintf(launch->message, sizeof launch->message, "%s (thread %d of block %u, %u, %u)", problem, running.id,
             block.x, block.y, block.z);
    launch->failed_at = where ? checker::offset_in_library(where) : 0;
    jump(caller);
}

extern "C" const char* emu_mangled_name(const std::type_info* type) { return type->name(); }

// Not reentrant: Python holds its lock through the call.
extern "C" void emu_launch(Launch* request) {
    launch = request;
    thread_count = launch->block.x * launch->block.y * launch->block.z;
    random_state = launch->order;
    SubnormalFlush flush(launch->flush_subnormals);
    try {
        for (int id = 0; id < thread_count; ++id)
            if (!threads[id].stack) create_fiber(id);
        checker::begin_launch(*launch);
        if (!__builtin_setjmp(caller)) run_grid();
    } catch (const std::bad_alloc&) {
        snprintf(launch->message, sizeof launch->message, "the emulator is out of memory");
    }
    checker::end_launch();
}

}  // namespace emu
