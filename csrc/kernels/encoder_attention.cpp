// Attention with no cache and no order: each token sees its whole sequence, or a window around it.
#include <numeric>
#include <vector>

#include "kernels/attention_tile.h"
#include "kernels/requests.h"

namespace cb {
namespace {

enum { kOut, kQuery, kKey, kValue, kStarts, kSlopes, kBuckets, kByQuery, kByKey, kSinks };

struct Sequence {
  int64_t first_token, tokens, first_block, first_tile;
};

// Keys and values are first laid out as a cache, in which each sequence starts a block.
Tensor scratch_cache(const Op& op, char* memory) {
  const Tensor& key = op.tensors[kKey];
  const int64_t tokens = key.shape[0], width = key.width() + op.tensors[kValue].width();
  const int64_t blocks = tokens / kBlockMultiple + std::min(tokens, op.tensors[kStarts].width());
  const int64_t page = kBlockMultiple * width;
  // A head's pages lie together, since it is read from end to end.
  return {memory,
          Dtype::f32,
          4,
          {blocks, key.shape[1], kBlockMultiple, width},
          {page, blocks * page, width, 1}};
}

// Adds the bias of relative positions to one query's scores. `buckets` is indexed by the key's
// position less the query's, from the middle, and its ends serve all greater distances.
void add_bias(const Op& op, int64_t query, int64_t head, int64_t first_key, int64_t count,
              float* scores) {
  const int64_t reach = op.tensors[kBuckets].width() / 2;
  const int32_t* buckets = op.tensors[kBuckets].as<int32_t>() + reach;
  const float scale = op.floats[0] * kLog2E;
  for (int table : {kByQuery, kByKey}) {
    const Tensor& bias = op.tensors[table];
    if (!bias.present()) continue;
    const int64_t step = table == kByKey ? bias.stride[0] : 0;
    const float* line = bias.as<float>() + (table == kByKey ? first_key : query) * bias.stride[0] +
                        head * bias.stride[1];
    for (int64_t i = 0; i < count; ++i, line += step)
      scores[i] += scale * line[buckets[std::clamp(first_key + i - query, -reach, reach)]];
  }
}

bool buckets_fit(const Op& op) {
  const Tensor& buckets = op.tensors[kBuckets];
  for (int table : {kByQuery, kByKey})
    for (int64_t i = 0; op.tensors[table].present() && i < buckets.width(); ++i)
      if (uint64_t(buckets.index(i)) >= uint64_t(op.tensors[table].width())) return false;
  return true;
}

void attend(const Op& op, Team& team, const KvCache<float>& cache, const int32_t* blocks,
            const Sequence& sequence, int64_t kv_head, int64_t first) {
  const Tensor &query = op.tensors[kQuery], &out = op.tensors[kOut];
  const int64_t group = query.shape[1] / op.tensors[kKey].shape[1];
  const int64_t rows = std::min<int64_t>(kTileQueries, sequence.tokens * group - first);
  const int64_t reach = op.ints[0] ? op.ints[0] - 1 : sequence.tokens;
  const auto first_key = [&](int64_t row) { return std::max<int64_t>(0, row / group - reach); };
  const auto last_key = [&](int64_t row) {
    return std::min(sequence.tokens - 1, row / group + reach);
  };
  const auto line = [&](const Tensor& of, int64_t row) {
    return of.at((sequence.first_token + row / group) * of.stride[0] +
                 (kv_head * group + row % group) * of.stride[1]);
  };
  const auto head_of = [&](int64_t row) { return kv_head * group + row % group; };
  const auto bias = [&](int r, int64_t key, int64_t count, float* scores) {
    if (op.tensors[kBuckets].present())
      add_bias(op, sequence.first_token + (first + r) / group, head_of(first + r),
               sequence.first_token + key, count, scores);
  };
  const Tensor& slopes = op.tensors[kSlopes];
  AttentionTile<float> tile(cache, op.floats[1], team);
  for (int64_t row = first; row < first + rows; ++row) {
    const float slope = slopes.present() ? slopes.as<float>()[head_of(row)] : 0;
    tile.add_row({first_key(row), last_key(row), row / group, slope}, query.dtype, line(query, row),
                 op.floats[0]);
  }
  const int64_t end = last_key(first + rows - 1) + 1;
  tile.attend(blocks + sequence.first_block, kv_head, first_key(first), end, end, bias);
  const Tensor& sinks = op.tensors[kSinks];
  for (int64_t r = 0; r < rows; ++r) {
    auto softmax = tile.softmax(r);
    if (sinks.present()) softmax.add_sink(sinks.as<float>()[head_of(first + r)]);
    write_scaled(out.dtype, line(out, first + r), out.width(), tile.sum(r), 1 / softmax.total);
  }
}

void run(const Op& op, Team& team) {
  const Tensor &key = op.tensors[kKey], &value = op.tensors[kValue];
  const int64_t kv_heads = key.shape[1], group = op.tensors[kQuery].shape[1] / kv_heads;
  std::vector<Sequence> sequences;
  int64_t block_count = 0, tiles = 0;
  const auto add = [&](int64_t, int64_t first, int64_t tokens) {
    sequences.push_back({first, tokens, block_count, tiles});
    block_count += ceil_div(tokens, kBlockMultiple);
    tiles += ceil_div(tokens * group, kTileQueries);
    return true;
  };
  if (!for_each_request(op.tensors[kStarts], INT32_MAX, key.shape[0], add))
    return team.fail("encoder_attention: starts must rise from 0 to the number of tokens");
  if (!buckets_fit(op)) return team.fail("encoder_attention: a bucket lies outside its table");
  const auto owner = [&](int64_t Sequence::* first, int64_t number) -> const Sequence& {
    return std::partition_point(sequences.begin(), sequences.end(),
                                [&](const Sequence& s) { return s.*first <= number; })[-1];
  };
  std::vector<int32_t> blocks(block_count);
  std::iota(blocks.begin(), blocks.end(), 0);
  const Tensor pages = scratch_cache(op, team.shared<char>(op));
  const KvCache<float> cache(pages, key.width(), value.width());

  team.for_each(kv_heads * block_count, [&](int64_t unit) {
    const int64_t head = unit / block_count, block = unit % block_count;
    const Sequence& sequence = owner(&Sequence::first_block, block);
    const int64_t first = (block - sequence.first_block) * kBlockMultiple;
    const int64_t count = std::min(kBlockMultiple, sequence.tokens - first);
    // Unused keys are masked, but stale subnormal ones would be slow to multiply.
    if (count < kBlockMultiple)
      std::fill_n(cache.page(block, head), kBlockMultiple * cache.key_size, 0.f);
    for (int64_t i = 0; i < count; ++i)
      cache.write(block * kBlockMultiple + i, key, value, sequence.first_token + first + i, head);
  });
  team.barrier();
  team.for_each(kv_heads * tiles, [&](int64_t unit) {
    const Sequence& sequence = owner(&Sequence::first_tile, unit % tiles);
    attend(op, team, cache, blocks.data(), sequence, unit / tiles,
           (unit % tiles - sequence.first_tile) * kTileQueries);
  });
}

void check(Op& op) {
  const Tensor& query = op.need_lines(kQuery, "query", kFloats, 3);
  const Tensor& key = op.need_lines(kKey, "key", kFloats, 3);
  const Tensor& value = op.need_lines(kValue, "value", kFloats, 3);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 3);
  op.require(same_lines(out, query) && same_lines(key, value) && key.shape[0] == query.shape[0] &&
                 key.width() == query.width() && out.width() == value.width(),
             "query, key, value and out must agree in tokens, heads and sizes");
  op.require(key.shape[1] > 0 && query.shape[1] > 0 && query.shape[1] % key.shape[1] == 0,
             "the KV heads must divide the query heads");
  check_head_sizes(op, key.width(), value.width());
  op.need_lines(kStarts, "starts", only(Dtype::i32), 1);
  op.allow_vector(kSlopes, "alibi", only(Dtype::f32), query.shape[1]);
  op.allow_vector(kSinks, "sinks", only(Dtype::f32), query.shape[1]);
  for (int table : {kByQuery, kByKey}) {
    if (!op.tensors[table].present()) continue;
    op.require(same_lines(op.need_lines(table, "a bias", only(Dtype::f32), 3), query),
               "a bias must be [tokens, heads, buckets]");
    op.require(op.need_lines(kBuckets, "buckets", only(Dtype::i32), 1).width() % 2,
               "buckets must have a middle");
  }
  op.require(op.ints[0] >= 0 && op.ints[0] <= INT32_MAX && op.floats[1] >= 0,
             "window and soft_cap must not be negative");
  op.shared_bytes = scratch_cache(op, nullptr).numel() * sizeof(float);
}

// Ints: the window to each side, the token included, or 0. Floats: the scale; the soft cap, or 0.
const Register encoder_attention({"encoder_attention", 1 << kOut, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
