// The dense matrix, of the 16-bit type Out. A warp takes one chunk.

DEVICE u32 converted(u32 pair) {
  const float low = widen(f16{(unsigned short)pair}), high = widen(f16{(unsigned short)(pair >> 16)});
  return pair_of<Out>(low * LaneBits::PAIR_UNIT, high * LaneBits::PAIR_UNIT);
}

extern "C" __global__ void __launch_bounds__(256) decode_chunks(const u32* bits, uint4* out, i64 chunks, i64 across) {
  const u32 lane = threadIdx.x % 32, chunk = blockIdx.x * 8 + threadIdx.x / 32;
  if (chunk >= chunks) return;
  u32 own[K];
  bits += i64(chunk) * CHUNK_WORDS;
  if (HALF_BITS % 2 == 0) load_words<K>(own, bits + lane * K);
  const LaneBits lane_bits = HALF_BITS % 2 ? LaneBits::at(bits) : LaneBits(own);
  const u32 strip = chunk / u32(across), is_odd = lane % 2;
  out += (16 * i64(strip) + lane / 4) * 8 * across + 8 * (chunk - strip * u32(across)) + lane % 4 / 2 * 4 + is_odd;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    u32 pieces[2][4];
#pragma unroll
    for (int q = 0; q < 4; ++q) {  // neighbours trade a piece, so that each store fills whole sectors
      const u32 first = converted(lane_bits.pair(4 * q + 2 * h)), second = converted(lane_bits.pair(4 * q + 2 * h + 1));
      const u32 other = __shfl_xor_sync(WARP, is_odd ? first : second, 1);
      pieces[0][q] = is_odd ? other : first, pieces[1][q] = is_odd ? second : other;
    }
#pragma unroll
    for (int p = 0; p < 2; ++p) out[64 * h * across + 2 * p] = {pieces[p][0], pieces[p][1], pieces[p][2], pieces[p][3]};
  }
}
