// Stands in for the source's `warpgroups.cuh`. A tile copy lands at once and a product reads its
// operands only when it is waited for, so a stage that is released too early gives wrong sums.

struct TensorMap { const char* first; const long long* description; };
#define MAP_PARAMETER TensorMap
ROUTINE TensorMap encode_map(const long long* words, const long long* description) {
  TensorMap map = {(const char*)words[description[0]] + description[1], description};
  const int* box = (const int*)(description + 13);
  bool is_valid = (size_t)map.first % 16 == 0 && box[0] * description[2] == 128 && description[3] >= 2;
  for (int dim = 0; dim < description[3]; ++dim)
    is_valid &= description[4 + dim] > 0 && box[dim] <= 256 && (!dim || (description[8 + dim] % 16 == 0 && description[8 + dim] >= 0));
  if (!is_valid) stop(3);
  return map;
}

struct PhaseBarrier { long long bytes : 24, pending : 16, arrivals : 16, parity : 2; };
static void count_on(i64* word, int arrivals, int bytes) {
  PhaseBarrier* barrier = (PhaseBarrier*)word;
  barrier->pending -= arrivals, barrier->bytes += bytes, ++machine.progress;
  if (barrier->pending < 0) stop(3);
  if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->arrivals, barrier->parity ^= 1;
}
ROUTINE void open_barrier(i64* barrier, int arrivals) { *(PhaseBarrier*)barrier = {0, arrivals, arrivals, 0}; }
ROUTINE void cluster_barrier() { await_cluster(); }
ROUTINE void arrive(i64* barrier) { count_on(barrier, 1, 0); }
ROUTINE void arrive_in_block(i64* barrier, int block) { count_on(in_block(barrier, block), 1, 0); }
ROUTINE void arrive_expecting(i64* barrier, int bytes) { count_on(barrier, 1, bytes); }
ROUTINE void arrive_after_copies(i64* barrier) { commit(), await<0>(), arrive(barrier); }
static void await_phase(i64* barrier, int parity) {
  while (((PhaseBarrier*)barrier)->parity == parity) yield_fiber();
  ++machine.progress;
  // The warps of a group move in step on a GPU, so none of them can miss a phase.
  if (thread_index() >= 128) wait_at(named_barriers(16 + thread_index() / 128), 128);
}

ROUTINE int increment(int* counter) { return (*counter)++; }
ROUTINE void warp_barrier() { wait_at(machine.current->warp_barrier, 32); }
ROUTINE void named_barrier(int name, int threads) { wait_at(named_barriers(name), threads); }
ROUTINE void signal_barrier(int name, int threads) {
  Barrier* barrier = named_barriers(name);
  if (++machine.progress, ++barrier->arrived == threads) *barrier = {0, barrier->generation + 1};
}
ROUTINE void fence_scratch() {}
template <int count> ROUTINE void shrink_registers() {}
template <int count> ROUTINE void grow_registers() {}

ROUTINE void copy_or_zero(void* to, const void* from, bool wanted) {
  alignas(16) static const char zeros[16] = {};
  copy_async<16>(to, wanted ? from : zeros);
}

template <int blocks, typename... Corner> static void copy_tile(void* to, TensorMap map, i64* barrier, Corner... corner) {
  const long at[5] = {(long)corner...};
  if (sizeof...(corner) != map.description[3] || ((char*)to - scratch) % 1024) stop(3);
  for (int block = 0; block < blocks; ++block) {
    int bytes = copy_box(blocks > 1 ? in_block(scratch, block) : scratch, (char*)to - scratch, map.first, map.description, at);
    count_on(blocks > 1 ? in_block(barrier, block) : barrier, 0, -bytes);
  }
}

// What each thread of this warp gives.
template <typename T> static const T* from_warp(T own) {
  static T given[16 * 1024];
  T* warp = given + (block_index() % machine.blocks * 1024 + thread_index()) / 32 * 32;
  warp_barrier();
  warp[thread_index() % 32] = own;
  warp_barrier();
  return warp;
}
static void store_matrices(void* row, unsigned a, unsigned b, unsigned c, unsigned d) {
  void* const* rows = from_warp(row);
  const unsigned words[] = {a, b, c, d};
  for (int matrix = 0; matrix < 4; ++matrix) ((unsigned*)rows[8 * matrix + thread_index() % 32 / 4])[thread_index() % 4] = words[matrix];
}

ROUTINE u64 describe_matrix(const void* base, int beyond, int panel_bytes) { return joined((char*)base + beyond - scratch, panel_bytes); }
template <int width, bool is_bfloat16, bool transposes_left, bool transposes_right> struct ProductForm {};
template <int width, bool is_bfloat16, bool transposes_left, bool transposes_right>
static void multiply_tiles(ProductForm<width, is_bfloat16, transposes_left, transposes_right>, float* sums, u64 left, u64 right, int adds) {
  start_product({sums, width, is_bfloat16, adds != 0, {left, transposes_left}, {right, transposes_right}});
}
template <int width, bool is_bfloat16, bool transposes_right>
static void multiply_tiles(ProductForm<width, is_bfloat16, false, transposes_right>, float* sums, Words<4> left, u64 right, int adds) {
  PendingProduct product = {sums, width, is_bfloat16, adds != 0, {}, {right, transposes_right}, true};
  const Words<4>* quad = from_warp(left) + thread_index() % 32 / 4 * 4;
  for (int row = 0; row < 2; ++row)
    for (int k = 0; k < 16; ++k) product.rows[row][k] = quad[k % 8 / 2].at[row + k / 8 * 2] >> 16 * (k % 2);
  start_product(product);
}
ROUTINE void begin_products() {}
ROUTINE void commit_products() { ++machine.current->committed_products; }
template <int pending> ROUTINE void await_products() {
  finish_products(pending);
  wait_at(named_barriers(16 + thread_index() / 128), 128);
}
template <int count> ROUTINE void pin(float (&)[count]) {}
