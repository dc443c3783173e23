// Runs a grid, one cluster at a time. Statuses: 1 a fault, 2 a deadlock, 3 a bad access.
#include <ucontext.h>
#include <setjmp.h>

#include "hardware.h"
#undef scratch

Machine machine;

enum { STACK_BYTES = 128 * 1024, MOST_FIBERS = 16 * 1024 };
struct Slot { ucontext_t start; jmp_buf resume; bool started; };
static Fiber* fibers;
static Slot* slots;
static jmp_buf scheduler;
static void (*kernel)(const long long*);
static const long long* arguments;

// ucontext only gives a fiber its stack: its switches make a system call, and these do not.
extern "C" void yield_fiber() {
  if (!_setjmp(slots[machine.current - fibers].resume)) _longjmp(scheduler, 1);
}

extern "C" void stop(int status) {
  machine.fault = status;
  _longjmp(scheduler, 1);
}

extern "C" void wait_at(Barrier* barrier, int expected) {
  ++machine.progress;
  int generation = barrier->generation;
  if (++barrier->arrived == expected) *barrier = {0, generation + 1};
  while (barrier->generation == generation) yield_fiber();
}

static void run_fiber() {
  for (;;) {
    kernel(arguments);
    machine.current->done = 1;
    ++machine.progress;
    yield_fiber();
  }
}

static void resume(int number) {
  machine.current = &fibers[number];
  if (_setjmp(scheduler)) return;
  Slot* slot = &slots[number];
  if (slot->started) _longjmp(slot->resume, 1);
  static char* stacks = (char*)malloc((size_t)STACK_BYTES * MOST_FIBERS);
  slot->started = true;
  getcontext(&slot->start);
  slot->start.uc_stack = {stacks + (size_t)number * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&slot->start, run_fiber, 0);
  setcontext(&slot->start);
}

struct Launch { void (*kernel)(const long long*); long blocks, threads, cluster, scratch_bytes; };

extern "C" int launch(const Launch* launch, const long long* words) {
  static Barrier barriers[MOST_FIBERS];
  static unsigned mailboxes[MOST_FIBERS + 32 * 16];
  static PendingCopy* copies = (PendingCopy*)malloc(sizeof(PendingCopy) * 256 * MOST_FIBERS);
  if (!fibers) fibers = (Fiber*)calloc(MOST_FIBERS, sizeof(Fiber)), slots = (Slot*)calloc(MOST_FIBERS, sizeof(Slot));
  int threads = launch->threads, count = threads * launch->cluster, warps = (threads + 31) / 32;
  long guarded = launch->scratch_bytes + 64;
  char* shared = (char*)aligned_alloc(64, guarded * launch->cluster);
  kernel = launch->kernel, arguments = words;
  machine = {0, {}, threads, (int)launch->cluster, 0, guarded, shared};
  memset(barriers, 0, sizeof barriers);
  for (long first = 0; first < launch->blocks && !machine.fault; first += launch->cluster) {
    memset(shared, 0xff, guarded * launch->cluster);
    for (int i = 0; i < count; ++i) {
      int block = i / threads, warp = block * warps + i % threads / 32;
      fibers[i] = {unsigned(first + block), unsigned(i % threads), shared + block * guarded, &barriers[block],
                   &barriers[16 + warp], &mailboxes[32 * warp], 0, 0, 0, copies + 256 * i};
    }
    for (int running = count; running && !machine.fault;) {
      long before = machine.progress;
      running = 0;
      for (int i = 0; i < count && !machine.fault; ++i) {
        // Alternate clusters run their threads backwards, so that no order hides a race.
        int number = first / launch->cluster % 2 ? count - 1 - i : i;
        if (!fibers[number].done) resume(number);
        running += !fibers[number].done;
      }
      if (running && machine.progress == before && !machine.fault) machine.fault = 2;
    }
    for (int block = 1; block <= launch->cluster; ++block)
      for (int i = 1; i <= 64; ++i)
        if (shared[block * guarded - i] != (char)0xff) machine.fault = 3;
  }
  if (machine.fault) memset(slots, 0, sizeof(Slot) * count);
  free(shared);
  return machine.fault;
}
