// The loop of sum_all_but_each. vector_passes.hpp includes it, once for each instruction set.
//
// An output is the sum of the inputs before its own and of those after it. While one block is
// written the next is read, so that memory works in both directions at once.

template <class T>
struct SidesLoop {
  static constexpr size_t kVectors = kSidesBlockBytes / kVectorBytes;
  static constexpr size_t kInputsAhead = 8;

  struct Block {
    Vector<T> vectors[kVectors];

    // Of all numbers, only -0 leaves every other as it is.
    void clear() {
      for (Vector<T>& vector : vectors) vector = -Vector<T>{};
    }
    void add(const Block& other) {
      for (size_t i = 0; i < kVectors; ++i) vectors[i] += other.vectors[i];
    }
    void load(const void* input, size_t block) {
      if (!input) return clear();
      const char* from = static_cast<const char*>(input) + block * sizeof(Block);
#pragma GCC unroll 16
      for (size_t i = 0; i < kVectors; ++i) {
        Vector<T> vector;
        std::memcpy(&vector, from + i * kVectorBytes, kVectorBytes);
        vectors[i] = vector;
      }
    }
    void copy(const Block& other) {
#pragma GCC unroll 16
      for (size_t i = 0; i < kVectors; ++i) vectors[i] = other.vectors[i];
    }
    template <bool kStream>
    void store_sum(const Block& other, void* out, size_t block) const {
      Vector<T>* to = static_cast<Vector<T>*>(out) + block * kVectors;
#pragma GCC unroll 16
      for (size_t i = 0; i < kVectors; ++i) {
        const Vector<T> sum = with_one_nan(vectors[i] + other.vectors[i]);
        if constexpr (kStream) {
          store_past_cache(to + i, (Words)sum);
        } else {
          to[i] = sum;
        }
      }
    }
  };

  static void prefetch(const void* input, size_t block) {
    for (size_t line = 0; line < sizeof(Block); line += kLineBytes) {
      __builtin_prefetch(static_cast<const char*>(input) + block * sizeof(Block) + line);
    }
  }

  static void run(void* const* outs, const void* const* inputs, size_t sides, size_t blocks,
                  bool stream) {
    Block values[kMaxSides], after[kMaxSides], sum;
    for (size_t side = 0; side < sides; ++side) values[side].load(inputs[side], 0);
    size_t side_ahead = kInputsAhead % sides, block_ahead = 1 + kInputsAhead / sides;
    for (size_t block = 0; block < blocks; ++block) {
      sum.clear();
      for (size_t side = sides; side-- > 0;) {
        after[side].copy(sum);
        sum.add(values[side]);
      }
      sum.clear();
      for (size_t side = 0; side < sides; ++side) {
        if (inputs[side_ahead] && block_ahead < blocks) prefetch(inputs[side_ahead], block_ahead);
        if (++side_ahead == sides) side_ahead = 0, ++block_ahead;
        if (outs[side] && stream && side > 0) {
          sum.template store_sum<true>(after[side], outs[side], block);
        } else if (outs[side]) {
          sum.template store_sum<false>(after[side], outs[side], block);
        }
        sum.add(values[side]);
        if (block + 1 < blocks) values[side].load(inputs[side], block + 1);
      }
    }
  }
};
