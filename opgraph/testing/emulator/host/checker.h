// Between the scheduler, which says who runs and when they meet, and the checker, which watches memory.
#pragma once

#include "runtime.h"

namespace emu {

struct Running {
    int id;  // within the block
    const char* stack;
};

constexpr long stack_size = 128 * 1024;
extern Running running;

namespace checker {

void begin_launch(const Launch& launch);
void end_launch();
void begin_block();
void block_met();
void lanes_met(int warp, unsigned lanes);
long offset_in_library(const void* code);

}  // namespace checker
}  // namespace emu
