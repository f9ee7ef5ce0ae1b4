// Attention over the paged cache, for any mix of prefill and decode.
#include <vector>

#include "kernels/attention_tile.h"
#include "kernels/requests.h"

namespace cb {
namespace {

enum { kOut, kQuery, kCache, kBlockTable, kQueryStarts, kSeqLens, kSlopes, kSinks, kAhead };

// Split-KV: keys are cut into parts, each with a softmax of its own, and the parts are merged in
// order. A request that has one token in the step spreads its parts over the threads, and any other
// goes through them in turn. The cuts lie at fixed positions, so both ways give the same bits.
class KeyParts {
 public:
  // `window` is 0 for a layer that sees all earlier keys.
  explicit KeyParts(int64_t window)
      : size_(round_up(std::max<int64_t>(ceil_div(window, kEqualParts - 1), 1), kLeastSize)),
        grows_(window == 0) {}

  // The first key of the part after the one that holds `key`. Without a window, the parts past the
  // first kEqualParts double in size whenever the position doubles, so long contexts have few.
  int64_t next_cut(int64_t key) const {
    int64_t size = size_;
    while (grows_ && key >= size * kEqualParts) size *= 2;
    return round_up(key + 1, size);
  }

  // How many parts keys [begin, end) touch.
  int64_t count(int64_t begin, int64_t end) const {
    int64_t parts = 0;
    for (; begin < end; begin = next_cut(begin)) ++parts;
    return parts;
  }

  // The most parts that a token sees in a sequence of up to `length` keys.
  int64_t most(int64_t length) const {
    return grows_ ? count(0, length) : std::min(kEqualParts, ceil_div(length, size_));
  }

 private:
  static constexpr int64_t kLeastSize = 512, kEqualParts = 32;
  const int64_t size_;
  const bool grows_;
};

// Cross-attention sees all keys, whatever the window.
KeyParts key_parts_of(const Op& op) { return KeyParts(op.ints[1] ? 0 : op.ints[0]); }

struct Request {
  const int32_t* blocks;
  int64_t first_token, tokens, length;
  int64_t first_key;  // The first that any of its tokens sees.
  int64_t parts;      // How many are spread over the threads, or 1.
  int64_t tiles;      // For each KV head.
  int64_t first_item, first_partial;
};

class Attention {
 public:
  Attention(const Op& op, Team& team)
      : op_(op),
        team_(team),
        heads_(op.tensors[kQuery].shape[1]),
        kv_heads_(op.tensors[kCache].shape[1]),
        group_(heads_ / kv_heads_),
        value_size_(op.tensors[kOut].width()),
        window_(op.ints[0] ? op.ints[0] : INT32_MAX),
        chunk_(op.ints[3] ? op.ints[3] : INT32_MAX),
        crosses_(op.ints[1]),
        key_parts_(key_parts_of(op)) {}

  void run() {
    // Every thread reads the batch for itself, which is cheaper than a barrier.
    static thread_local std::vector<Request> requests;
    if (const char* fault = read_batch(requests)) return team_.fail(fault);
    const int64_t key_size = op_.tensors[kQuery].width();
    with_cache(op_.tensors[kCache], key_size, value_size_, op_.ints[2], [&](const auto& cache) {
      // Items differ in size, so they are dealt round the threads and not in ranges.
      const int64_t threads = team_.size();
      team_.for_each(threads, ceil_div(items_, threads), [&](int64_t unit, int64_t pass) {
        const int64_t item = pass * threads + unit;
        if (item >= items_) return;
        const auto after =
            std::partition_point(requests.begin(), requests.end(),
                                 [&](const Request& r) { return r.first_item <= item; });
        compute(cache, after[-1], item - after[-1].first_item);
      });
    });
    if (partials_ == 0) return;
    team_.barrier();
    team_.for_each(requests.size() * kv_heads_, [&](int64_t unit) {
      const Request& request = requests[unit / kv_heads_];
      for (int64_t h = 0; request.parts > 1 && h < group_; ++h)
        merge(request, unit % kv_heads_ * group_ + h);
    });
  }

 private:
  const char* read_batch(std::vector<Request>& requests) {
    const Tensor &table = op_.tensors[kBlockTable], &cache = op_.tensors[kCache];
    const int64_t tokens = op_.tensors[kQuery].shape[0], block_size = cache.shape[2];
    const char* fault = "attention: query_starts must rise from 0 to the number of tokens";
    const auto refuse = [&](const char* why) { return fault = why, false; };
    const auto add = [&](int64_t i, int64_t first_token, int64_t count) {
      Request r;
      r.blocks = reinterpret_cast<const int32_t*>(table.row(i));
      r.first_token = first_token;
      r.tokens = count;
      r.length = op_.tensors[kSeqLens].as<int32_t>()[i];
      if (r.length < (crosses_ ? 0 : r.tokens) || r.length > table.width() * block_size)
        return refuse(
            "attention: a sequence is shorter than its query or longer than its block table");
      r.first_key = first_key(r.length - r.tokens);
      for (int64_t b = r.first_key / block_size, end = ceil_div(r.length, block_size); b < end; ++b)
        if (r.blocks[b] < 0 || r.blocks[b] >= cache.shape[0])
          return refuse("attention: a block index lies outside the cache");
      r.parts = r.tokens > 1 || r.length == 0 ? 1 : key_parts_.count(r.first_key, r.length);
      r.tiles = ceil_div(r.tokens * group_, kTileQueries);
      r.first_item = items_;
      r.first_partial = partials_;
      items_ += r.parts * r.tiles * kv_heads_;
      if (r.parts > 1) partials_ += r.parts * heads_;
      requests.push_back(r);
      return true;
    };
    requests.clear();
    const int64_t most = std::min(table.shape[0], op_.tensors[kSeqLens].width());
    return for_each_request(op_.tensors[kQueryStarts], most, tokens, add) ? nullptr : fault;
  }

  int64_t first_key(int64_t position) const {
    return crosses_ ? 0 : std::max(position / chunk_ * chunk_, position - window_ + 1);
  }

  int64_t last_key(const Request& request, int64_t token) const {
    if (crosses_) return request.length - 1;
    const Tensor& ahead = op_.tensors[kAhead];
    const int64_t more = ahead.present() ? ahead.as<int32_t>()[request.first_token + token] : 0;
    return request.length - 1 -
           std::max<int64_t>(0, request.tokens - 1 - token - std::max<int64_t>(0, more));
  }

  // One part's result for one head: its Softmax and then its sum.
  float* partial(const Request& request, int64_t head, int64_t part) const {
    const int64_t index = request.first_partial + head * request.parts + part;
    return team_.shared<float>() + index * (2 + value_size_);
  }

  template <class T>
  void compute(const KvCache<T>& cache, const Request& request, int64_t item) const {
    const Tensor &query = op_.tensors[kQuery], &slopes = op_.tensors[kSlopes];
    // A head at a time, so that its keys stay in cache; late tiles see the most, and go first.
    const int64_t part = item % request.parts, kv_head = item / request.parts / request.tiles;
    const int64_t first = (request.tiles - 1 - item / request.parts % request.tiles) * kTileQueries;
    const int64_t rows = std::min<int64_t>(kTileQueries, request.tokens * group_ - first);
    const int64_t past = request.length - request.tokens;
    AttentionTile<T> tile(cache, op_.floats[1], team_);
    int64_t begin = first_key(past + first / group_), end = 0;
    for (int64_t row = first; row < first + rows; ++row) {
      const int64_t token = row / group_, head = kv_head * group_ + row % group_;
      const int64_t last = last_key(request, token);
      end = std::max(end, last + 1);
      const float slope = slopes.present() ? slopes.as<float>()[head] : 0;
      tile.add_row(
          {first_key(past + token), last, past + token, slope}, query.dtype,
          query.at((request.first_token + token) * query.stride[0] + head * query.stride[1]),
          op_.floats[0]);
    }
    const auto head_of = [&](int64_t r) { return kv_head * group_ + (first + r) % group_; };
    if (request.parts > 1) {
      for (int64_t skipped = 0; skipped < part; ++skipped) begin = key_parts_.next_cut(begin);
      tile.attend(request.blocks, kv_head, begin, std::min(end, key_parts_.next_cut(begin)));
      for (int64_t r = 0; r < rows; ++r) {
        store_as(partial(request, head_of(r), part), tile.softmax(r));
        map(value_size_, same, partial(request, head_of(r), part) + 2, tile.sum(r));
      }
      return;
    }
    Softmax wholes[kTileQueries] = {};
    for (; key_parts_.next_cut(begin) < end; begin = key_parts_.next_cut(begin)) {
      tile.attend(request.blocks, kv_head, begin, key_parts_.next_cut(begin));
      for (int64_t r = 0; r < rows; ++r) {
        merge_part(wholes[r], tile.merged_sum(r), tile.softmax(r), tile.sum(r), value_size_);
        tile.restart(r);
      }
    }
    tile.attend(request.blocks, kv_head, begin, end);
    for (int64_t r = 0; r < rows; ++r) {
      merge_part(wholes[r], tile.merged_sum(r), tile.softmax(r), tile.sum(r), value_size_);
      finish(request.first_token + (first + r) / group_, head_of(r), wholes[r], tile.merged_sum(r));
    }
  }

  void merge(const Request& request, int64_t head) const {
    Softmax whole = {};
    float sum[kMaxHeadSize];
    for (int64_t part = 0; part < request.parts; ++part) {
      const float* result = partial(request, head, part);
      merge_part(whole, sum, load_as<Softmax>(result), result + 2, value_size_);
    }
    finish(request.first_token, head, whole, sum);
  }

  void finish(int64_t token, int64_t head, Softmax softmax, float* sum) const {
    const Tensor &out = op_.tensors[kOut], &sinks = op_.tensors[kSinks];
    if (sinks.present()) softmax.total += std::exp(sinks.as<float>()[head] - softmax.peak);
    write_scaled(out.dtype, out.at(token * out.stride[0] + head * out.stride[1]), value_size_, sum,
                 softmax.total == 0 ? 0 : 1 / softmax.total);
  }

  const Op& op_;
  Team& team_;
  const int64_t heads_, kv_heads_, group_, value_size_, window_, chunk_;
  const bool crosses_;
  const KeyParts key_parts_;
  int64_t items_ = 0, partials_ = 0;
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
  const int64_t parts = key_parts_of(op).most(table.width() * cache.shape[2]);
  op.shared_bytes =
      std::min(query.shape[0], table.shape[0]) * parts * heads * (2 + out.width()) * sizeof(float);
}

void run(const Op& op, Team& team) { Attention(op, team).run(); }

// Ints: the window, or 0; whether the keys are another sequence's, and all seen; the code of a
// cache of bytes; the size of the chunks that no token sees out of, or 0.
// Floats: the scale; the soft cap, or 0.
const Register attention({"attention", 1 << kOut, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
