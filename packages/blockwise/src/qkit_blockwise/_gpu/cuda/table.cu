// Codes into a table of 16, in the checkpoint's own layout, as the ring's matmul reads them. `ring/matmul.cu` says what
// a format must define. K and the blocks are multiples of 64, so that a row's chunk has one scale.

// A byte becomes two weights by one lookup, and each lane has a bank to itself.
constexpr int TABLE_BYTES = 256 * 32 * 4;

struct Arguments : Problem {
  const uint4* codes;
  const float *table, *absmax;
  int block_shift, low_first;  // the shift is from chunks

  // Chunks are counted in 32 bits, from the start of the codes.
  DEVICE u32 first_chunk(const Tile& tile, int row) const {
    return (u32(tile.expert) * n + 16 * tile.first_group + row) * chunks();
  }
  DEVICE int features(const Tile& tile) const { return min(16 * tile.groups, n - 16 * tile.first_group); }
};

struct Weights {
  struct Row {  // an odd number of 16-byte pieces, which spreads eight rows over all banks
    uint4 codes[STAGE_CHUNKS][2];
    float scales[4];
  } rows[16 * GROUPS];
};

struct Fetcher {
  static_assert(4 % STAGE_CHUNKS == 0 && ACTIVATION == PLAIN);
  static constexpr int ROWS = 64 / STAGE_CHUNKS;  // that the team copies at a time, with two threads for each chunk
  u32 at, stride, to, to_scale;
  int rows, chunk, half;

  // Of those two threads, each copies the scale of every other turn.
  DEVICE Fetcher(const Arguments& p, const Tile& tile, Weights& first, int thread) {
    const int row = thread / (2 * STAGE_CHUNKS);
    chunk = settled(thread / 2 % STAGE_CHUNKS), half = settled(thread % 2), rows = settled(p.features(tile) - row);
    at = p.first_chunk(tile, row) + chunk, stride = settled(ROWS * p.chunks());
    to = settled(address(&first.rows[row].codes[chunk][half]));
    to_scale = settled(address(&first.rows[row + ROWS * half].scales[chunk]));
  }

  DEVICE void fetch(const Arguments& p, u32 stage, int left) {
#pragma unroll
    for (int i = 0; i < 16 * GROUPS / ROWS; ++i) {
      const u32 offset = stage * sizeof(Weights) + i * ROWS * sizeof(Weights::Row);
      copy_line(to + offset, p.codes + (2 * (at + i * stride) + half), i * ROWS < rows && chunk < left);
      if (i % 2) continue;
      const float* scale = p.absmax + ((at + (i + half) * stride) >> p.block_shift);
      copy_word(to_scale + offset, scale, (i + half) * ROWS < rows, chunk < left);
    }
    at += STAGE_CHUNKS;
  }

  static DEVICE void warm(const Arguments&, const Tile&, int) {}
};

// Of a thread's two features. The weights of each half of a step are one word, of which it takes one byte.
struct TableCodes {
  const uint4* words[2];  // read as late as may be, since registers are scarce
  u32 scales[2], bank, picker;

  // A dot product of bytes picks the byte, scales it and adds the base in one instruction.
  DEVICE void decode(int step, u32 (&out)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 own = words[i % 2][step / 2];
      const u32 word = step % 2 ? (i / 2 ? own.w : own.z) : (i / 2 ? own.y : own.x);
      u32 place, both;
      asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(place) : "r"(word), "r"(picker), "r"(bank));
      asm("ld.shared.u32 %0, [%1];" : "=r"(both) : "r"(place));
      out[i] = multiply<NUMBER>(both, scales[i % 2]);
    }
  }
};

struct Reader {
  const Arguments& p;
  const Tile& tile;
  const int lane;
  const u32 table;

  static DEVICE void fill_table(const Arguments& p, u32 table, int thread) {
    const float entry = p.table[thread % 16];
    for (int i = thread; i < TABLE_BYTES / 16; i += CONSUMERS) {
      const float high = __shfl_sync(WARP, entry, i / 128), low = __shfl_sync(WARP, entry, i / 8 % 16);
      const u32 both = p.low_first ? pair_of<NUMBER>(low, high) : pair_of<NUMBER>(high, low);
      asm volatile("st.shared.v4.u32 [%0], {%1, %1, %1, %1};" ::"r"(table + 16 * i), "r"(both) : "memory");
    }
    sync_threads(1 + FEATURE_TEAMS, CONSUMERS);
  }

  DEVICE u32 unusual(const Weights&, int, int, int) const { return 0; }

  template <bool>
  DEVICE TableCodes read(const Weights& stage, int slot, int, int chunk) const {
    TableCodes codes;
    codes.bank = table + 4 * lane, codes.picker = 128u << 8 * (lane % 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Weights::Row& row = stage.rows[16 * slot + 8 * i + lane / 4];
      codes.words[i] = row.codes[chunk];
      codes.scales[i] = pair_of<NUMBER>(row.scales[chunk], row.scales[chunk]);
    }
    return codes;
  }

  template <int SUMS>
  DEVICE void finish(float (&)[SUMS], int, int) const {}
};
