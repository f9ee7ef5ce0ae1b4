// Attention over the paged cache, for any mix of prefill and decode.
#include "kernels/attention_work.h"

namespace cb {
namespace {

// For the results of single parts. It holds a long context for a few dozen tokens.
constexpr int64_t kSharedBytesPerThread = 1 << 20;

class Attention {
 public:
  using Tile = AttentionWork::Tile;

  Attention(const Op& op, Team& team)
      : op_(op), team_(team), work_(op, team.size()), value_size_(op.tensors[kOut].width()) {}

  void run() {
    // Every thread divides the work for itself, which is cheaper than a barrier.
    if (const char* fault = work_.divide()) return team_.fail(fault);
    const int64_t key_size = op_.tensors[kQuery].width();
    with_cache(op_.tensors[kCache], key_size, value_size_, op_.ints[2], [&](const auto& cache) {
      team_.share_out([&](int owner) { return work_.share(owner); },
                      [&](Range share, int64_t i) { compute(cache, share.begin + i); });
    });
  }

 private:
  template <class T>
  void compute(const KvCache<T>& cache, int64_t number) const {
    const auto [kv_head, item] = work_.item(number);
    const Tile& tile = work_.tile(item);
    // What follows is likely this thread's next item.
    const int64_t limit = std::min(tile.keys.end, item.keys.end + kSpan);
    for (int64_t b = item.keys.begin / cache.block_size; b * cache.block_size < limit; ++b)
      if (tile.request.blocks[b] < 0 || tile.request.blocks[b] >= cache.tensor.shape[0])
        return team_.fail("attention: a block index lies outside the cache");
    team_.count(tile.rows.begin ? kRepeatedReads : kFirstReads,
                item.keys.size() * cache.tensor.width() * sizeof(T));

    AttentionTile<T> rows(cache, op_.floats[1], team_);
    const Tensor &query = op_.tensors[kQuery], &slopes = op_.tensors[kSlopes];
    for (int64_t r = 0; r < tile.rows.size(); ++r) {
      const auto [token, head] = work_.token_and_head(tile, kv_head, r);
      const float slope = slopes.present() ? slopes.as<float>()[head] : 0;
      rows.add_row(work_.query_row(tile.request, token, slope), query.dtype,
                   query.at(token * query.stride[0] + head * query.stride[1]), op_.floats[0]);
    }
    Softmax wholes[kTileQueries] = {};
    int64_t part = item.first_part;
    for (int64_t begin = item.keys.begin, end; begin < item.keys.end; begin = end, ++part) {
      end = std::min(item.keys.end, work_.parts.next_cut(begin));
      rows.attend(tile.request.blocks, kv_head, begin, end, limit);
      for (int64_t r = 0; r < tile.rows.size(); ++r) {
        if (tile.spread_parts) {
          store_as(partial(tile, kv_head, r, part), rows.softmax(r));
          map(value_size_, same, partial(tile, kv_head, r, part) + 2, rows.sum(r));
        } else {
          merge_part(wholes[r], rows.merged_sum(r), rows.softmax(r), rows.sum(r), value_size_);
        }
        if (end < item.keys.end) rows.restart(r);
      }
    }
    // Whoever ends a tile's last part merges them.
    if (tile.spread_parts && !team_.completes(op_, work_.counter(tile, kv_head),
                                              part - item.first_part, tile.spread_parts))
      return;
    for (int64_t r = 0; r < tile.rows.size(); ++r) {
      for (part = 0; part < tile.spread_parts; ++part) {
        const float* result = partial(tile, kv_head, r, part);
        merge_part(wholes[r], rows.merged_sum(r), load_as<Softmax>(result), result + 2,
                   value_size_);
      }
      const auto [token, head] = work_.token_and_head(tile, kv_head, r);
      finish(token, head, wholes[r], tile.keys.size() > 0 ? rows.merged_sum(r) : rows.sum(r));
    }
  }

  // One part's result for one row: its Softmax and then its sum.
  float* partial(const Tile& tile, int64_t kv_head, int64_t row, int64_t part) const {
    return team_.shared<float>(op_) + work_.partial(tile, kv_head, row, part) * (2 + value_size_);
  }

  void finish(int64_t token, int64_t head, Softmax softmax, float* sum) const {
    const Tensor &out = op_.tensors[kOut], &sinks = op_.tensors[kSinks];
    if (sinks.present()) softmax.add_sink(sinks.as<float>()[head]);
    char* to = out.at(token * out.stride[0] + head * out.stride[1]);
    write_scaled(out.dtype, to, value_size_, sum, softmax.total == 0 ? 0 : 1 / softmax.total);
    team_.wrote(to, value_size_ * size_of(out.dtype));
  }

  const Op& op_;
  Team& team_;
  AttentionWork work_;
  const int64_t value_size_;
};

void check(Op& op) {
  const Tensor& query = op.need_lines(kQuery, "query", kFloats, 3);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 3);
  op.require(same_lines(out, query), "out must have the tokens and heads of query");
  const Tensor& cache = need_cache(op, kCache, query.width(), out.width(), op.ints[2]);
  const int64_t heads = query.shape[1];
  op.require(heads > 0 && heads % cache.shape[1] == 0, "the KV heads must divide the query heads");
  const Tensor& table = op.need_lines(kBlockTable, "block_table", only(Dtype::i32), 2);
  op.need_lines(kQueryStarts, "query_starts", only(Dtype::i32), 1);
  op.need_lines(kSeqLens, "seq_lens", only(Dtype::i32), 1);
  op.allow_vector(kSlopes, "alibi", only(Dtype::f32), heads);
  op.allow_vector(kSinks, "sinks", only(Dtype::f32), heads);
  op.allow_vector(kAhead, "ahead", only(Dtype::i32), query.shape[0]);
  op.require(op.ints[0] >= 0 && op.ints[3] >= 0 && op.floats[1] >= 0,
             "window, chunk and soft_cap must not be negative");
  const int64_t parts = KeyParts(op).most(table.width() * cache.shape[2]);
  op.shared_bytes =
      std::min<int64_t>(query.shape[0] * parts * heads * (2 + out.width()) * sizeof(float),
                        kSharedBytesPerThread * op.threads);
  op.counters = AttentionWork::kTilesPerThread * op.threads;
  op.nanoseconds = query.numel(), op.announces = true;
}

void run(const Op& op, Team& team) { Attention(op, team).run(); }

int64_t more_nanoseconds(const Op& op) {
  const Tensor &query = op.tensors[kQuery], &lengths = op.tensors[kSeqLens];
  int64_t pairs = 0;
  for_each_request(op.tensors[kQueryStarts], lengths.width(), query.shape[0],
                   [&](int64_t i, int64_t, int64_t tokens) {
                     pairs += tokens * std::max(0, lengths.as<int32_t>()[i]);
                     return true;
                   });
  return pairs * query.shape[1] * query.width() / 8;
}

// Ints: the window, or 0; whether the keys are another sequence's, and all seen; the code of a
// cache of bytes; the size of the chunks that no token sees out of, or 0.
// Floats: the scale; the soft cap, or 0.
const Register attention({"attention", 1 << kOut, 0, check, run, nullptr, nullptr,
                          more_nanoseconds});

}  // namespace
}  // namespace cb
