// The loops of blocks.hpp. This is a part of vector_passes.hpp, and is included only there.
//
// A block is a header and a code for each element. A whole block's codes are interleaved: of its n
// words, word j holds elements j, n + j, 2n + j and so on, lowest bits first. Shifts alone then
// pack and unpack it, with vectors of any width. A shorter block has its codes in order.

template <class T>
struct FloatBits {
  using Scalar = T;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Value = Vector<T>;
  using Bits = Vector<Word>;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr Word kMagnitude = ~Word{0} >> 1;
  // Nothing smaller is rounded up to an infinity: 126/64 times the greatest power of two.
  static constexpr Word kLargest = Word{2 * kBias} << kMantissa | Word{62} << (kMantissa - 6);

  static T from_bits(Word bits) {
    T value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
  static T with_exponent(int biased) { return from_bits(Word(biased) << kMantissa); }
};

// Multiples of the scale from -126 to 126, plus 128. The header is the scale's biased exponent.
template <class T>
struct Int8Codes : FloatBits<T> {
  using F = FloatBits<T>;
  using Code = uint8_t;
  static constexpr size_t kHeaderBytes = 2;
  static constexpr Code kNan = 0, kLeast = 1, kGreatest = 255;
  // Added to a small number, this rounds it and leaves its code in the lowest bits.
  static constexpr T kShifter = T(typename F::Word{3} << (F::kMantissa - 1)) + 128;

  static uint16_t header_for(typename F::Word largest) {
    // The least scale that will do, so that packing a value again loses nothing.
    constexpr typename F::Word kAbove126 = (typename F::Word{2} << (F::kMantissa - 6)) - 1;
    const int exponent = (largest + kAbove126) >> F::kMantissa;
    return exponent > 7 ? exponent - 6 : 1;
  }
  static typename F::Bits encode(typename F::Value value, uint16_t header) {
    return (typename F::Bits)(value * F::with_exponent(2 * F::kBias - header) + kShifter) & 0xff;
  }
  static typename F::Value decode(typename F::Bits code, uint16_t header) {
    const auto zero = (typename F::Bits)(typename F::Value{} + (kShifter - 128));
    return ((typename F::Value)(code | zero) - kShifter) * F::with_exponent(header);
  }
};

// bfloat16 has the range of float32. For float64, the header is added to each code's exponent.
template <class T>
struct Bfloat16Codes : FloatBits<T> {
  using F = FloatBits<T>;
  using Code = uint16_t;
  using Bits = typename F::Bits;
  static constexpr size_t kHeaderBytes = sizeof(T) == 4 ? 0 : 2;
  static constexpr Code kNan = 0x7fc0, kLeast = 0xff80, kGreatest = 0x7f80;
  static constexpr int kDropped = F::kMantissa - 7;

  static uint16_t header_for(typename F::Word largest) {
    const int exponent = largest >> F::kMantissa;
    return kHeaderBytes > 0 && exponent > 253 ? exponent - 253 : 0;
  }
  static Bits encode(typename F::Value value, uint16_t header) {
    constexpr typename F::Word kBelowHalf = (typename F::Word{1} << (kDropped - 1)) - 1;
    const Bits bits = (Bits)value;
    const Bits rounded = (bits + kBelowHalf + (bits >> kDropped & 1)) >> kDropped;
    if constexpr (kHeaderBytes == 0) {
      return rounded;
    } else {
      const Bits size = (rounded & (F::kMagnitude >> kDropped)) - (uint64_t{header} << 7);
      return (size & ((size >> 63) - 1)) | (bits >> 48 & 0x8000);
    }
  }
  static typename F::Value decode(Bits code, uint16_t header) {
    if constexpr (kHeaderBytes == 0) {
      return (typename F::Value)(code << kDropped);
    } else {
      const Bits size = code & 0x7fff;
      const Bits scaled = (size + (uint64_t{header} << 7)) & (((size - 1) >> 63) - 1);
      return (typename F::Value)(scaled << kDropped | (code & 0x8000) << 48);
    }
  }
};

template <class Codes>
struct Blocks {
  using T = typename Codes::Scalar;
  using Code = typename Codes::Code;
  using Word = typename Codes::Word;
  using Value = typename Codes::Value;
  using Bits = typename Codes::Bits;
  using Ints = Vector<int32_t>;
  static constexpr size_t kLanes = kVectorBytes / sizeof(T);
  static constexpr size_t kCodesPerWord = sizeof(T) / sizeof(Code);
  static constexpr size_t kWords = kBlockElements / kCodesPerWord;
  static constexpr size_t kBlockBytes = Codes::kHeaderBytes + kBlockElements * sizeof(Code);
  static constexpr uint16_t kNotAllFinite = 0x8000;  // in a header

  template <class V>
  static V load(const void* from) {
    V loaded;
    std::memcpy(&loaded, from, sizeof loaded);
    return loaded;
  }
  template <class V>
  static void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
  }
  static size_t interleaved(size_t element) {
    return element % kWords * kCodesPerWord + element / kWords;
  }

  template <size_t kStep, size_t... kLane>
  static int32_t greatest(Ints ints, std::index_sequence<kLane...> lanes) {
    if constexpr (kStep == 0) {
      return ints[0];
    } else {
      return greatest<kStep / 2>(Max::apply(ints, Ints{ints[kLane ^ kStep]...}), lanes);
    }
  }

  // Adds a block to its residual. Returns the upper 32 bits of the greatest magnitude, in place.
  static Word add_block(T* residual, const T* values) {
    constexpr int kLowerBits = 8 * sizeof(T) - 32;
    Ints largest = {};
#pragma GCC unroll 8
    for (size_t i = 0; i < kBlockElements; i += kLanes) {
      const Value sum = load<Value>(residual + i) + load<Value>(values + i);
      store(residual + i, sum);
      largest = Max::apply(largest, (Ints)(((Bits)sum & Codes::kMagnitude) >> kLowerBits));
    }
    constexpr size_t kInts = kVectorBytes / 4;
    return Word(greatest<kInts / 2>(largest, std::make_index_sequence<kInts>())) << kLowerBits;
  }

  static void encode_block(void* codes, T* residual, uint16_t header) {
    for (size_t word = 0; word < kWords; word += kLanes) {
      Bits words = {};
#pragma GCC unroll 8
      for (size_t part = 0; part < kCodesPerWord; ++part) {
        T* rest = residual + part * kWords + word;
        const Value value = load<Value>(rest);
        const Bits code = Codes::encode(value, header);
        store(rest, value - Codes::decode(code, header));
        words |= code << (8 * sizeof(Code) * part);
      }
      store(static_cast<char*>(codes) + word * sizeof(Word), words);
    }
  }

  template <bool kAdd>
  static void decode_block(T* out, const void* codes, uint16_t header) {
    for (size_t word = 0; word < kWords; word += kLanes) {
      const Bits words = load<Bits>(static_cast<const char*>(codes) + word * sizeof(Word));
#pragma GCC unroll 8
      for (size_t part = 0; part < kCodesPerWord; ++part) {
        const Bits code = words >> (8 * sizeof(Code) * part) & std::numeric_limits<Code>::max();
        const Value value = Codes::decode(code, header);
        T* to = out + part * kWords + word;
        store(to, kAdd ? with_one_nan(load<Value>(to) + value) : value);
      }
    }
  }

  // A short block, or one with huge or non-finite values, which are kept out of the vector code.
  [[gnu::noinline]] static void pack_odd_block(char* block, T* residual, size_t count) {
    const T limit = Codes::from_bits(Codes::kLargest);
    T tame[kBlockElements] = {}, rest[kBlockElements] = {};
    for (size_t i = 0; i < count; ++i) {
      const T value = residual[i];
      if (__builtin_isfinite(value))
        tame[i] = value > limit ? limit : value < -limit ? -limit : value;
    }
    uint16_t header = Codes::header_for(add_block(rest, tame));
    Code codes[kBlockElements];
    encode_block(codes, rest, header);
    for (size_t i = 0; i < count; ++i) {
      const T value = residual[i];
      Code code = codes[interleaved(i)];
      residual[i] = (value - tame[i]) + rest[i];
      if (!__builtin_isfinite(value)) {
        code = value > 0 ? Codes::kGreatest : value < 0 ? Codes::kLeast : Codes::kNan;
        header |= kNotAllFinite;
        residual[i] = 0;
      }
      const size_t place = count == kBlockElements ? interleaved(i) : i;
      store(block + Codes::kHeaderBytes + place * sizeof(Code), code);
    }
    std::memcpy(block, &header, Codes::kHeaderBytes);
  }

  template <bool kAdd>
  [[gnu::noinline]] static void unpack_odd_block(T* out, const char* packed, uint16_t header,
                                                 size_t count) {
    Code codes[kBlockElements] = {};
    for (size_t i = 0; i < count; ++i) {
      const size_t place = count == kBlockElements ? interleaved(i) : i;
      codes[interleaved(i)] = load<Code>(packed + place * sizeof(Code));
    }
    T values[kBlockElements];
    decode_block<false>(values, codes, header & ~kNotAllFinite);
    constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
    for (size_t i = 0; i < count; ++i) {
      T value = values[i];
      const Code code = codes[interleaved(i)];
      if (code == Codes::kGreatest) value = std::numeric_limits<T>::infinity();
      if (code == Codes::kLeast) value = -std::numeric_limits<T>::infinity();
      if (code == Codes::kNan) value = kNan;
      if (kAdd) value += out[i];
      out[i] = value == value ? value : kNan;
    }
  }

  static void pack(void* packed, void* residual_bytes, const void* value_bytes, size_t count) {
    auto* block = static_cast<char*>(packed);
    auto* residual = static_cast<T*>(residual_bytes);
    auto* values = static_cast<const T*>(value_bytes);
    size_t done = 0;
    for (; done + kBlockElements <= count; done += kBlockElements, block += kBlockBytes) {
      const Word largest = add_block(residual + done, values + done);
      if (__builtin_expect(largest >= Codes::kLargest, false)) {
        pack_odd_block(block, residual + done, kBlockElements);
        continue;
      }
      const uint16_t header = Codes::header_for(largest);
      std::memcpy(block, &header, Codes::kHeaderBytes);
      encode_block(block + Codes::kHeaderBytes, residual + done, header);
    }
    if (done == count) return;
    for (size_t i = done; i < count; ++i) residual[i] += values[i];
    pack_odd_block(block, residual + done, count - done);
  }

  template <bool kAdd>
  static void unpack(void* out_bytes, const void* packed, size_t count) {
    auto* block = static_cast<const char*>(packed);
    auto* out = static_cast<T*>(out_bytes);
    for (size_t done = 0; done < count; done += kBlockElements, block += kBlockBytes) {
      uint16_t header = 0;
      std::memcpy(&header, block, Codes::kHeaderBytes);
      const char* codes = block + Codes::kHeaderBytes;
      const size_t length = count - done < kBlockElements ? count - done : kBlockElements;
      if (__builtin_expect(length < kBlockElements || (header & kNotAllFinite), false)) {
        unpack_odd_block<kAdd>(out + done, codes, header, length);
      } else {
        decode_block<kAdd>(out + done, codes, header);
      }
    }
  }

  static constexpr BlockCodec describe() {
    return {Codes::kHeaderBytes, sizeof(Code), pack, unpack<false>, unpack<true>};
  }
};
