// Routines that kernels call, in terms of `hardware.cuh` alone.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned long long u64;
typedef signed char i8;
typedef long long i64;

template <int count> struct alignas(4 * count) Words { unsigned at[count]; };

ROUTINE unsigned low_word(u64 x) { return (unsigned)x; }
ROUTINE unsigned high_word(u64 x) { return (unsigned)(x >> 32); }
ROUTINE u64 joined(unsigned low, unsigned high) { return (u64)high << 32 | low; }

// Sixteen bytes from any element: the aligned vector that holds the first, then the bytes that it
// lacks in aligned pieces. Nothing past the last is touched, and no branch holds up other reads.
template <typename T> ROUTINE Words<4> read_unaligned(const T* p, bool wanted) {
  const unsigned skew = (u64)p & 15;
  const u8* start = (const u8*)p - skew;
  Words<4> w = {};
  Words<2> two = {};
  unsigned one = 0, half = 0, byte = 0;
  if (wanted) w = *(const Words<4>*)start;
  if (wanted && skew & 8) two = *(const Words<2>*)(start + 16);
  if (wanted && skew & 4) one = *(const unsigned*)(start + 16 + (skew & 8));
  if (wanted && sizeof(T) < 4 && skew & 2) half = *(const u16*)(start + 16 + (skew & 12));
  if (wanted && sizeof(T) < 2 && skew & 1) byte = start[16 + (skew & 14)];
  const bool far = skew & 8, odd = skew & 4;
  w = {{far ? w.at[2] : w.at[0], far ? w.at[3] : w.at[1], far ? two.at[0] : w.at[2], far ? two.at[1] : w.at[3]}};
  w = {{odd ? w.at[1] : w.at[0], odd ? w.at[2] : w.at[1], odd ? w.at[3] : w.at[2], odd ? one : w.at[3]}};
  const unsigned bits = sizeof(T) < 4 ? 8 * (skew & 3) : 0, rest = half | byte << 8 * (skew & 2);
  return {{funnel(w.at[0], w.at[1], bits), funnel(w.at[1], w.at[2], bits), funnel(w.at[2], w.at[3], bits), funnel(w.at[3], rest, bits)}};
}

// For a divisor that many quotients share: by its rounded reciprocal, mended by the exact remainder.
// Unlike the built-in division it does not branch. The last bit can differ at the ends of the range.
ROUTINE float divide_by_shared(float x, float divisor) {
  const float scale = fabs(divisor) < 0x1p-100f ? 0x1p64f : 1;  // Or the reciprocal could overflow.
  const float reciprocal = 1 / (divisor * scale), rough = x * scale * reciprocal;
  const float mended = fma(fma(-rough, divisor * scale, x * scale), reciprocal, rough);
  return fabs(mended) > 0 ? mended : rough;
}

ROUTINE float widen_bfloat16(u16 x) { return __uint_as_float((unsigned)x << 16); }
ROUTINE float low_bfloat16(unsigned pair) { return __uint_as_float(pair << 16); }
ROUTINE float high_bfloat16(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }
ROUTINE float low_float16(unsigned pair) { return widen_float16((u16)pair); }
ROUTINE float high_float16(unsigned pair) { return widen_float16((u16)(pair >> 16)); }

// The built-in division branches for each element, into a long routine if the dividend is zero.
// These do not branch, and round to the same 16 bits. A quotient of bfloat16s is 2^-17 of itself
// from any tie, far more than the reciprocal's error. One of float16s needs mending first.
ROUTINE float bfloat16_quotient(float x, float divisor) {
  const float scale = fabs(divisor) < 0x1p-64f ? 0x1p16f : 0.25f;  // Keeps the reciprocal normal.
  return x * scale * approximate_reciprocal(divisor * scale);
}
ROUTINE float float16_quotient(float x, float divisor) {
  const float reciprocal = approximate_reciprocal(divisor), rough = x * reciprocal;
  const float mended = fma(fma(-rough, divisor, x), reciprocal, rough);
  return fabs(mended) > 0 ? mended : rough;
}
#define DIVIDE(type) ROUTINE unsigned div_##type(unsigned a, unsigned b) { \
  return narrow_##type(type##_quotient(low_##type(a), low_##type(b)), type##_quotient(high_##type(a), high_##type(b))); }
DIVIDE(bfloat16) DIVIDE(float16)

ROUTINE double maximum(double a, double b) { return a != a || a > b ? a : b; }
ROUTINE double minimum(double a, double b) { return a != a || a < b ? a : b; }
ROUTINE float approximate_exp(float x) { return approximate_exp2(x * 1.442695041f); }
ROUTINE double approximate_exp(double x) { return exp(x); }
ROUTINE float softmax_exp(float x) { return subnormal_exp2(x * 1.442695041f); }
ROUTINE double softmax_exp(double x) { return exp(x); }
ROUTINE double approximate_reciprocal(double x) { return 1 / x; }

template <typename T> ROUTINE T integer_divide(T a, T b) { return b == 0 ? -1 : b + 1 == 0 ? 0 - (u64)a : a / b; }
template <typename T> ROUTINE T integer_fmod(T a, T b) { return b == 0 ? -1 : b + 1 == 0 ? 0 : a % b; }

template <typename T> ROUTINE T floor_divide(T a, T b) {
  T quotient = integer_divide(a, b);
  return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

template <typename T> ROUTINE T integer_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base + 1 == 0 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent != 0; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return (T)result;
}

template <typename T> ROUTINE T integer_gcd(T a, T b) {
  u64 x = a < 0 ? 0 - (u64)a : a, y = b < 0 ? 0 - (u64)b : b;
  while (y != 0) { u64 rest = x % y; x = y; y = rest; }
  return (T)x;
}

template <typename T> ROUTINE T shift_left(T x, T count) { return (u64)count < 8 * sizeof(T) ? (u64)x << count : 0; }
template <typename T> ROUTINE T shift_right(T x, T count) { return (u64)count < 8 * sizeof(T) ? x >> count : x < 0 ? -1 : 0; }

// Four calls that differ only in `word` share their rounds once they are inlined.
ROUTINE i64 philox(i64 key, i64 offset, i64 block, i64 word) {
  unsigned k0 = low_word(key), k1 = high_word(key);
  unsigned c0 = low_word(offset), c1 = high_word(offset), c2 = low_word(block), c3 = high_word(block);
#pragma unroll
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    u64 low = (u64)c0 * 0xD2511F53u, high = (u64)c2 * 0xCD9E8D57u;
    c0 = high_word(high) ^ c1 ^ k0; c2 = high_word(low) ^ c3 ^ k1;
    c1 = low_word(high); c3 = low_word(low);
  }
  return word & 2 ? (word & 1 ? c3 : c2) : (word & 1 ? c1 : c0);
}

// Replaces the bits of an element by `change` of them. One that would stay the same is only read.
template <typename T, typename Change> ROUTINE void atomic_update(T* p, Change change) {
  unsigned* word = (unsigned*)((u64)p & ~3ull);
  unsigned shift = 8 * ((u64)p & 3), mask = (unsigned)(T)~0u << shift, seen = *(volatile unsigned*)word, old;
  do {
    old = seen;
    unsigned next = (old & ~mask) | ((unsigned)change((T)((old & mask) >> shift)) << shift & mask);
    if (next != old) seen = compare_and_swap(word, old, next);
  } while (seen != old);
}
template <typename Change> ROUTINE void atomic_update(u64* p, Change change) {
  u64 seen = *(volatile u64*)p, old;
  do {
    old = seen;
    u64 next = change(old);
    if (next != old) seen = compare_and_swap(p, old, next);
  } while (seen != old);
}
