// Stands in for `hardware.cuh`: the threads of one cluster run as fibers on one host thread.
// A fiber runs until it waits, so a missing barrier shows as a read of poisoned scratch.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ROUTINE static inline
#define KERNEL(threads, resident) static void
#define CLUSTER(blocks)

struct Barrier { int arrived, generation; };
struct PendingCopy { void* to; const void* from; int bytes, group; };
struct Fiber {
  unsigned block, thread;
  char* scratch;
  Barrier *block_barrier, *warp_barrier;
  unsigned* mailboxes;
  int done, committed, copy_count;
  PendingCopy* copies;
  int committed_products, product_count;
};
struct Machine { Fiber* current; Barrier cluster; int threads, blocks, fault; long scratch_bytes; char* first_scratch; long progress; };
extern "C" { extern Machine machine; void yield_fiber(); void wait_at(Barrier*, int); void stop(int); }

// The parts of `warpgroups.cuh` that are worth optimising, or that keep state.
struct SharedMatrix { unsigned long long description; bool is_transposed; };
struct PendingProduct {
  float* sums;
  int width;
  bool is_bfloat16, adds;
  SharedMatrix left, right;
  bool has_rows;
  unsigned short rows[2][16];
  int group;
};
extern "C" {
Barrier* named_barriers(int name);
int copy_box(char* block_scratch, long offset, const char* first, const long long* description, const long* corner);
void start_product(PendingProduct);
void finish_products(int pending);
}

#define scratch (machine.current->scratch)
ROUTINE unsigned block_index() { return machine.current->block; }
ROUTINE unsigned thread_index() { return machine.current->thread; }
ROUTINE void fail(const char*) { stop(1); }
ROUTINE void barrier() { wait_at(machine.current->block_barrier, machine.threads); }
ROUTINE void await_previous_kernel() {}
ROUTINE unsigned funnel(unsigned low, unsigned high, unsigned bits) { return ((unsigned long long)high << 32 | low) >> bits; }

// A mailbox counts the bytes sent to it less those expected, and its completed phases.
struct Mailbox { int bytes : 31; unsigned is_armed : 1; int phases; };
template <typename T> ROUTINE T* in_block(T* own, int block) {
  if (block < 0 || block >= machine.blocks) stop(3);
  return (T*)((char*)own - scratch + machine.first_scratch + block * machine.scratch_bytes);
}
static void count_bytes(Mailbox* box, int bytes) {
  box->bytes += bytes, ++machine.progress;
  if (box->is_armed && box->bytes == 0) box->is_armed = 0, ++box->phases;
}
ROUTINE void open_mailboxes(long long* boxes) { if (thread_index() == 0) boxes[0] = boxes[1] = 0; }
ROUTINE void await_cluster() { wait_at(&machine.cluster, machine.threads * machine.blocks); }
template <typename T, typename U> ROUTINE void send(T* own, U x, int block, long long* boxes, int turn) {
  *in_block(own, block) = x;
  count_bytes((Mailbox*)in_block(boxes + (turn & 1), block), sizeof(T));
}
static void receive(int bytes, long long* boxes, int turn) {
  Mailbox* box = (Mailbox*)(boxes + (turn & 1));
  if (thread_index() == 0) box->is_armed = 1, count_bytes(box, -bytes);
  while ((box->phases & 1) == (turn >> 1 & 1)) yield_fiber();
  ++machine.progress;
}

static unsigned word_from(unsigned x, int lane) {
  Fiber* self = machine.current;
  self->mailboxes[self->thread % 32] = x;
  wait_at(self->warp_barrier, 32);
  x = self->mailboxes[lane & 31];
  wait_at(self->warp_barrier, 32);
  return x;
}
ROUTINE unsigned word_xor(unsigned x, int distance) { return word_from(x, thread_index() ^ distance); }

// Copies land only when they are waited for.
template <int bytes> ROUTINE void copy_async(void* to, const void* from) {
  Fiber* self = machine.current;
  if (((size_t)to | (size_t)from) % bytes || self->copy_count == 256) stop(3);
  self->copies[self->copy_count++] = {to, from, bytes, self->committed};
}
ROUTINE void commit() { ++machine.current->committed; }
template <int pending> ROUTINE void await() {
  Fiber* self = machine.current;
  int kept = 0;
  for (int i = 0; i < self->copy_count; ++i) {
    PendingCopy copy = self->copies[i];
    if (copy.group < self->committed - pending) memcpy(copy.to, copy.from, copy.bytes);
    else self->copies[kept++] = copy;
  }
  self->copy_count = kept;
}

template <typename To, typename From> ROUTINE To bits_as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
ROUTINE float __uint_as_float(unsigned x) { return bits_as<float>(x); }
ROUTINE unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
ROUTINE double __longlong_as_double(long long x) { return bits_as<double>(x); }
ROUTINE long long __double_as_longlong(double x) { return bits_as<long long>(x); }
ROUTINE unsigned pick_bytes(unsigned low, unsigned high, unsigned picks) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (((unsigned long long)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
ROUTINE unsigned opaque(unsigned x) { return x; }
template <typename T> ROUTINE T unfolded(T x) { return x; }

static unsigned to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static unsigned to_float16(float x) { return bits_as<unsigned short>((_Float16)x); }
static float from_bfloat16(unsigned x) { return __uint_as_float(x << 16); }
static float from_float16(unsigned x) { return bits_as<_Float16>((unsigned short)x); }
ROUTINE float widen_float16(unsigned short x) { return from_float16(x); }
#define PAIRED(name, sign, type) static unsigned name##_##type(unsigned a, unsigned b) { \
  return narrow_##type(from_##type(a) sign from_##type(b), from_##type(a >> 16) sign from_##type(b >> 16)); }
#define PAIRS(type) \
  static unsigned narrow_##type(float low, float high) { return to_##type(low) | to_##type(high) << 16; } \
  PAIRED(add, +, type) PAIRED(sub, -, type) PAIRED(mul, *, type)
PAIRS(bfloat16)
PAIRS(float16)

ROUTINE void warm(const void*) {}
template <typename Four> ROUTINE Four read_once(const Four* p) { return *p; }
// The fragments of mma.m16n8k16, as the PTX manual lays them out over the threads of a warp.
static void multiply(float (*widen)(unsigned), float* c, const unsigned* own) {
  static unsigned words[1024][6];
  unsigned thread = thread_index(), (*warp)[6] = words + thread / 32 * 32;
  memcpy(words[thread], own, sizeof words[0]);
  wait_at(machine.current->warp_barrier, 32);
  for (int i = 0; i < 4; ++i) {
    int row = thread % 32 / 4 + 8 * (i / 2), column = thread % 4 * 2 + i % 2;
    double sum = c[i];
    for (int k = 0; k < 16; ++k) {
      unsigned a = warp[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2], b = warp[column * 4 + k % 8 / 2][4 + k / 8];
      sum += (double)widen(a >> 16 * (k % 2)) * widen(b >> 16 * (k % 2));
    }
    c[i] = sum;
  }
  wait_at(machine.current->warp_barrier, 32);
}
#define MULTIPLY(type) template <typename... Words> static void multiply_##type(float* c, Words... given) { \
  const unsigned own[] = {(unsigned)given...}; multiply(from_##type, c, own); }
MULTIPLY(bfloat16)
MULTIPLY(float16)

ROUTINE float maximum(float a, float b) { return a != a || a > b ? a : b; }
ROUTINE float minimum(float a, float b) { return a != a || a < b ? a : b; }
ROUTINE float subnormal_exp2(float x) { return exp2f(x); }
ROUTINE float approximate_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
ROUTINE float approximate_reciprocal(float x) { return 1 / x; }
template <typename T> ROUTINE T rsqrt(T x) { return 1 / sqrt((double)x); }
template <typename T> ROUTINE T erfinv(T y) {
  if (!(fabs(y) < 1) || y == 0) return fabs(y) == 1 ? y * INFINITY : y == 0 ? y : NAN;
  double low = 0, high = 7;
  for (int step = 0; step < 200; ++step) (erf((low + high) / 2) < fabs(y) ? low : high) = (low + high) / 2;
  return copysign(low, (double)y);
}
template <typename T> ROUTINE void atomic_add(T* p, T x) { *p += x; }
template <typename T> ROUTINE T compare_and_swap(T* p, T expected, T x) {
  T old = *p;
  if (old == expected) *p = x;
  return old;
}
