// Checks each load and store of a kernel. The kernel is built with g++'s sanitizers, and these are their hooks.
#include <link.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#include "checker.h"

namespace emu {

alignas(128) char dynamic_shared[max_dynamic_shared];

namespace checker {
namespace {

// A volatile load is taken to be meant as an atomic one.
enum Kind { load, store, atomic, volatile_load };
const char* const verbs[] = {"read", "write", "atomic update", "read"};

// Time moves on whenever threads meet, and 0 means never.
struct Access {
    unsigned time;
    int thread;
};

// Many threads may read a cell, or update it atomically. The last one and one not ordered before it stand for all.
struct Accesses {
    Access last, other;
};

struct Cell {
    Access write;
    Accesses reads, atomics;
};

struct Region : Extent {
    Cell* cells;  // one for each granule; none if the region is never written
    bool shared() const { return argument == 0; }
    bool holds(const char* at, long bytes) const { return at >= begin && at + bytes <= begin + size; }
};

std::vector<Region> regions;
std::vector<Region> library;  // its constants and __device__ variables
uintptr_t library_base;
unsigned now, block_began, block_met_at;
unsigned lane_met_at[1024][32];  // for each thread, until when it has seen the accesses of each lane of its warp

bool ordered_before_now(Access access, const Region& region) {
    if (access.time < block_began) return access.time == 0 || region.shared();
    if (access.thread == running.id || access.time < block_met_at) return true;
    return access.thread / 32 == running.id / 32 && access.time < lane_met_at[running.id][access.thread % 32];
}

struct Site {
    const void* code;
    Kind kind;
    const Region& region;
    long offset;

    void require_after(Access earlier, Kind earlier_kind) const {
        if (ordered_before_now(earlier, region)) return;
        const char* block = earlier.time < block_began ? "another" : "the same";
        if (region.shared())
            fail(code, "race in shared memory: %s with no barrier since the %s by thread %d", verbs[kind],
                 verbs[earlier_kind], earlier.thread);
        fail(code, "race at byte %ld of argument %d: %s with no barrier since the %s by thread %d of %s block", offset,
             region.argument, verbs[kind], verbs[earlier_kind], earlier.thread, block);
    }

    void require_after(Accesses earlier, Kind earlier_kind) const {
        require_after(earlier.last, earlier_kind);
        require_after(earlier.other, earlier_kind);
    }

    void join(Accesses& accesses) const {
        if (ordered_before_now(accesses.other, region)) accesses.other = accesses.last;
        accesses.last = {now, running.id};
    }

    void visit(Cell& cell) const {
        require_after(cell.write, store);
        if (kind == store || kind == atomic) require_after(cell.reads, load);
        if (kind == store || kind == load) require_after(cell.atomics, atomic);
        if (kind == store) cell.write = {now, running.id};
        else join(kind == load ? cell.reads : cell.atomics);
    }
};

// A struct's padding is never written, so a read is wrong only if all of it is unwritten. The rest reads as NaN or -1.
void require_written(const Region& region, long offset, long size, const void* code) {
    long unwritten = 0;
    for (long at = offset; at < offset + size; ++at)
        if (region.cells[at].write.time < block_began) region.begin[at] = -1, ++unwritten;
    if (unwritten == size) fail(code, "read of shared memory that nothing has written yet; is a barrier missing?");
}

[[noreturn]] void out_of_bounds(const char* at, long size, Kind kind, const void* code) {
    auto distance = [&](const Region& region) {
        return std::max<long>(region.begin - at, at - region.begin - region.size + 1);
    };
    const Region& nearest = *std::min_element(regions.begin(), regions.end(),
                                              [&](auto& a, auto& b) { return distance(a) < distance(b); });
    if (distance(nearest) > 1 << 20) fail(code, "out-of-bounds %s at %p, near no argument", verbs[kind], at);
    if (nearest.shared())
        fail(code, "out-of-bounds %s at byte %ld of %ld of shared memory", verbs[kind], at - nearest.begin,
             nearest.size);
    fail(code, "out-of-bounds %s of %ld bytes at byte %ld of argument %d, which has %ld", verbs[kind], size,
         at - nearest.begin, nearest.argument, nearest.size);
}

void check(const void* address, long size, Kind kind, const void* code) {
    const char* at = static_cast<const char*>(address);
    if (uintptr_t(at) - uintptr_t(running.stack) < stack_size || size == 0) return;
    if (regions.empty()) return;  // no launch: a library is being loaded, and initialises its variables
    for (const Region& region : regions) {
        if (!region.holds(at, size)) continue;
        if (!region.writable) {
            if (kind == store || kind == atomic) fail(code, "write to argument %d, which is const", region.argument);
            return;
        }
        long offset = at - region.begin;
        if (region.shared() && kind != store) require_written(region, offset, size, code);
        const Site site{code, kind, region, offset};
        int shift = __builtin_ctz(region.granule);
        for (long cell = offset >> shift; cell <= (offset + size - 1) >> shift; ++cell) site.visit(region.cells[cell]);
        return;
    }
    for (const Region& segment : library)
        if (segment.holds(at, size) && (segment.writable || kind == load || kind == volatile_load)) return;
    out_of_bounds(at, size, kind, code);
}

// Finds the kernel's library. __shared__ is thread_local, so its thread-local block holds its shared memory.
int add_library(dl_phdr_info* info, size_t, void* anchor) {
    library.clear();
    Region block{};
    for (const ElfW(Phdr)* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; ++header) {
        char* begin = reinterpret_cast<char*>(info->dlpi_addr + header->p_vaddr);
        long size = header->p_memsz;
        if (header->p_type == PT_LOAD) library.push_back({{begin, size, 1, int(header->p_flags & PF_W), -1}, nullptr});
        if (header->p_type == PT_TLS) block.begin = static_cast<char*>(info->dlpi_tls_data), block.size = size;
    }
    char* shared = static_cast<char*>(anchor);
    if (!block.holds(shared, 1)) return false;
    library_base = info->dlpi_addr;
    library.push_back({{block.begin, shared - block.begin, 1, true, -1}, nullptr});  // see shared_memory.ld
    regions.push_back({{shared, block.begin + block.size - shared, 1, true, 0}, nullptr});
    return true;
}

// Arguments that overlap become one region, so that a race between two names for the same memory shows.
void add_arguments(const Launch& launch) {
    std::vector<Extent> extents(launch.extents, launch.extents + launch.extent_count);
    std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    for (const Extent& extent : extents) {
        if (regions.empty() || extent.begin >= regions.back().begin + regions.back().size) {
            regions.push_back({extent, nullptr});
            continue;
        }
        Region& region = regions.back();
        region.size = std::max<long>(region.size, extent.begin + extent.size - region.begin);
        region.granule = std::min(region.granule, extent.granule);
        region.writable |= extent.writable;
    }
}

}  // namespace

void begin_launch(const Launch& launch) {
    add_arguments(launch);
    dl_iterate_phdr(add_library, launch.shared_anchor());
    regions.push_back({{dynamic_shared, launch.shared_bytes, 1, true, 0}, nullptr});
    for (Region& region : regions) {
        if (!region.writable) continue;
        region.cells = static_cast<Cell*>(calloc(region.size / region.granule + 1, sizeof(Cell)));
        if (!region.cells) throw std::bad_alloc();
    }
    now = 0;
    memset(lane_met_at, 0, sizeof lane_met_at[0] * launch.block.x * launch.block.y * launch.block.z);
}

void end_launch() {
    for (Region& region : regions) free(region.cells);
    regions.clear();
}

void begin_block() { block_began = block_met_at = ++now; }

void block_met() { block_met_at = ++now; }

void lanes_met(int warp, unsigned lanes) {
    unsigned seen[32] = {};
    ++now;
    for (int lane = 0; lane < 32; ++lane) {
        if (!(lanes >> lane & 1)) continue;
        for (int other = 0; other < 32; ++other)
            seen[other] = std::max(seen[other], lane_met_at[32 * warp + lane][other]);
        seen[lane] = now;
    }
    for (int lane = 0; lane < 32; ++lane)
        if (lanes >> lane & 1) memcpy(lane_met_at[32 * warp + lane], seen, sizeof seen);
}

long offset_in_library(const void* code) { return uintptr_t(code) - library_base - 1; }

}  // namespace checker

#define CALLER __builtin_return_address(0)

Bits atomic_load(const void* address, int size) {
    if (uintptr_t(address) % size) fail(CALLER, "misaligned address");
    checker::check(address, size, checker::atomic, CALLER);
    Bits value = 0;
    memcpy(&value, address, size);
    return value;
}

void atomic_store(void* address, int size, Bits value) { memcpy(address, &value, size); }

using checker::check;

extern "C" {

#define ACCESS_HOOKS(size)                                                                        \
    void __tsan_read##size(void* at) { check(at, size, checker::load, CALLER); }                  \
    void __tsan_write##size(void* at) { check(at, size, checker::store, CALLER); }                \
    void __tsan_volatile_read##size(void* at) { check(at, size, checker::volatile_load, CALLER); } \
    void __tsan_volatile_write##size(void* at) { check(at, size, checker::store, CALLER); }

ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)

void __tsan_init() {}
void __tsan_read_range(void* at, size_t size) { check(at, size, checker::load, CALLER); }
void __tsan_write_range(void* at, size_t size) { check(at, size, checker::store, CALLER); }

void* __wrap_memcpy(void* to, const void* from, size_t size) {
    check(from, size, checker::load, CALLER);
    check(to, size, checker::store, CALLER);
    return memcpy(to, from, size);
}

void* __wrap_memset(void* to, int byte, size_t size) {
    check(to, size, checker::store, CALLER);
    return memset(to, byte, size);
}

#define TRAP(name, problem) \
    void __ubsan_handle_##name##_abort() { fail(CALLER, problem); }

TRAP(add_overflow, "signed integer overflow in an addition")
TRAP(sub_overflow, "signed integer overflow in a subtraction")
TRAP(mul_overflow, "signed integer overflow in a multiplication")
TRAP(negate_overflow, "signed integer overflow in a negation")
TRAP(divrem_overflow, "integer division by zero, or of the lowest value by -1")
TRAP(shift_out_of_bounds, "shift by a negative amount, or by the type's width or more")
TRAP(float_cast_overflow, "conversion of a float that the integer type cannot hold")
TRAP(out_of_bounds, "array index out of range")
TRAP(type_mismatch_v1, "misaligned address")

}  // extern "C"
}  // namespace emu
