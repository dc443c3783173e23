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

static Barrier named[16][32];
extern "C" Barrier* named_barriers(int name) { return &named[machine.current->block % machine.blocks][name]; }

static long swizzled(long offset) { return offset ^ (offset >> 7 & 7) << 4; }

extern "C" int copy_box(char* block_scratch, long offset, const char* first, const long long* description, const long* corner) {
  const int *box = (const int*)(description + 13), size = description[2];
  long count = 1;
  for (int dim = 0; dim < description[3]; ++dim) count *= box[dim];
  if (offset + count * size > machine.scratch_bytes || corner[0] * size % 16) stop(3);
  for (long element = 0; element < count; ++element) {
    long rest = element, place = 0;
    bool is_inside = true;
    for (int dim = 0; dim < description[3]; rest /= box[dim++]) {
      long at = corner[dim] + rest % box[dim];
      is_inside &= at >= 0 && at < description[4 + dim];
      place += at * (dim ? description[8 + dim] : size);
    }
    char* to = block_scratch + swizzled(offset + element * size);
    is_inside ? memcpy(to, first + place, size) : memset(to, 0, size);
  }
  return count * size;
}

enum { MOST_PRODUCTS = 64 };
static PendingProduct* own_products() {
  static PendingProduct* products = (PendingProduct*)malloc(sizeof(PendingProduct) * MOST_PRODUCTS * MOST_FIBERS);
  return products + MOST_PRODUCTS * (machine.current - fibers);
}
extern "C" void start_product(PendingProduct product) {
  if (machine.current->product_count == MOST_PRODUCTS) stop(3);
  product.group = machine.current->committed_products;
  own_products()[machine.current->product_count++] = product;
}

// The layouts of the PTX manual for the 128-byte swizzle.
static unsigned short element_of(SharedMatrix matrix, int row, int k) {
  long start = (unsigned)matrix.description, panel = matrix.description >> 32;
  long offset = matrix.is_transposed ? row / 64 * panel + k * 128 + row % 64 * 2 : row * 128 + k * 2;
  return *(unsigned short*)(machine.current->scratch + swizzled(start + offset));
}

extern "C" void finish_products(int pending) {
  Fiber* self = machine.current;
  PendingProduct* products = own_products();
  int kept = 0, thread = self->thread % 128;
  for (int n = 0; n < self->product_count; ++n) {
    PendingProduct& p = products[n];
    if (p.group >= self->committed_products - pending) { products[kept++] = p; continue; }
    auto widen = [&](unsigned x) { return p.is_bfloat16 ? from_bfloat16(x) : from_float16(x); };
    double left[2][16];
    for (int r = 0; r < 2; ++r)
      for (int k = 0; k < 16; ++k)
        left[r][k] = widen(p.has_rows ? p.rows[r][k] : element_of(p.left, thread / 32 * 16 + thread % 32 / 4 + 8 * r, k));
    for (int column = 0; column < p.width / 4; ++column) {
      float* sums = p.sums + column / 2 * 4 + column % 2;
      double upper = p.adds ? sums[0] : 0, lower = p.adds ? sums[2] : 0;
      for (int k = 0; k < 16; ++k) {
        double right = widen(element_of(p.right, column / 2 * 8 + thread % 4 * 2 + column % 2, k));
        upper += left[0][k] * right, lower += left[1][k] * right;
      }
      sums[0] = upper, sums[2] = lower;
    }
  }
  self->product_count = kept;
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
    memset(named, 0, sizeof named);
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
