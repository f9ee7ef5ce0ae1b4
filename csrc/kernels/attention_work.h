// How paged attention divides a step's work among the threads, whose number never changes a bit.
#pragma once

#include <vector>

#include "kernels/attention_tile.h"
#include "kernels/requests.h"

namespace cb {

enum { kOut, kQuery, kCache, kBlockTable, kQueryStarts, kSeqLens, kSlopes, kSinks, kAhead };

// Split-KV: keys are cut into parts, each with a softmax of its own, and the parts are merged in
// order. The cuts lie at fixed positions, so it makes no difference who computes which part.
class KeyParts {
 public:
  // Cross-attention sees all keys, whatever the window.
  explicit KeyParts(const Op& op)
      : window_(op.ints[1] || op.ints[0] == 0 ? INT32_MAX : op.ints[0]),
        least_keys_(window_ <= kShortWindow ? kSpan : 2 * kSpan) {}

  // Of the part that holds `key`. The parts past the first kEqualParts double in size whenever the
  // position doubles, so long contexts have few. They stop growing at the window.
  int64_t size_at(int64_t key) const {
    int64_t size = least_keys_;
    while (std::min(key, window_ - 1) >= size * kEqualParts) size *= 2;
    return size;
  }
  // The first key of the next part.
  int64_t next_cut(int64_t key) const { return (key | (size_at(key) - 1)) + 1; }

  // How many parts some keys touch.
  int64_t count(Range keys) const {
    int64_t parts = 0;
    for (; keys.begin < keys.end; keys.begin = next_cut(keys.begin)) ++parts;
    return parts;
  }

  // The most parts that a token sees in a sequence of up to `length` keys.
  int64_t most(int64_t length) const { return count({0, std::min(length, window_)}) + 1; }

 private:
  static constexpr int64_t kEqualParts = 32, kShortWindow = 1024;
  const int64_t window_, least_keys_;
};

// Every KV head has the same items. The threads get runs of them that cost the same, a head after
// the other, so a head's keys are read on one NUMA node.
class AttentionWork {
 public:
  // A tile is spread if so many like it would be more than a thread's share.
  static constexpr int64_t kTilesPerThread = 4;

  struct Request {
    const int32_t* blocks;
    int64_t first_token, tokens, length;
  };
  // Some of a request's rows, which are its tokens times the query heads of a KV head.
  struct Tile {
    Request request;
    Range rows, keys;
    int64_t spread_parts = 0;  // If its keys are in several items: how many parts they have.
    int64_t first_partial = 0, counter = 0;
  };
  struct Item {
    int64_t tile, first_part;
    Range keys;
    int64_t middle;  // The cost of a head up to there.
  };

  AttentionWork(const Op& op, int threads)
      : parts(op),
        op_(op),
        threads_(threads),
        kv_heads_(op.tensors[kCache].shape[1]),
        group_(op.tensors[kQuery].shape[1] / kv_heads_),
        window_(op.ints[0] ? op.ints[0] : INT32_MAX),
        chunk_(op.ints[3] ? op.ints[3] : INT32_MAX),
        crosses_(op.ints[1]) {}

  // Returns what is wrong with the batch, or null.
  const char* divide() {
    if (const char* fault = read_batch()) return fault;
    const int64_t height = tile_height();
    for (const Request& request : requests_)
      // Late tiles see the most keys, and go first.
      for (int64_t first = round_up(request.tokens * group_, height); (first -= height) >= 0;)
        add_tile(request, {first, std::min(first + height, request.tokens * group_)});
    list_items();
    return nullptr;
  }

  // The numbers of a thread's items.
  Range share(int thread) const {
    if (items_.empty()) return {};
    const Range cost = Range{0, head_cost_ * kv_heads_}.share(thread, threads_);
    return {first_item_after(cost.begin), first_item_after(cost.end)};
  }

  // With its KV head.
  std::pair<int64_t, Item> item(int64_t number) const {
    return {number / items_.size(), items_[number % items_.size()]};
  }
  const Tile& tile(const Item& item) const { return tiles_[item.tile]; }

  std::pair<int64_t, int64_t> token_and_head(const Tile& tile, int64_t kv_head, int64_t row) const {
    const int32_t index = tile.rows.begin + row, group = group_;
    return {tile.request.first_token + index / group, kv_head * group + index % group};
  }

  QueryRow query_row(const Request& request, int64_t token, float slope) const {
    const int64_t later = request.first_token + request.tokens - 1 - token;
    const int64_t position = request.length - 1 - later;
    if (crosses_) return {0, request.length - 1, position, slope};
    const Tensor& ahead = op_.tensors[kAhead];
    const int64_t more = ahead.present() ? ahead.as<int32_t>()[token] : 0;
    const int64_t chunk_start = position < chunk_ ? 0 : position / chunk_ * chunk_;
    return {std::max(chunk_start, position - window_ + 1),
            position + std::clamp<int64_t>(more, 0, later), position, slope};
  }

  int64_t partial(const Tile& tile, int64_t kv_head, int64_t row, int64_t part) const {
    return kv_head * partials_ + tile.first_partial + row * tile.spread_parts + part;
  }
  int64_t counter(const Tile& tile, int64_t kv_head) const {
    return tile.counter * kv_heads_ + kv_head;
  }

  const KeyParts parts;

 private:
  // Reading a key takes as long as multiplying it by so many rows.
  static constexpr int64_t kReadingCost = 3;
  // Merging a part of a row takes as long as multiplying it by so many keys.
  static constexpr int64_t kMergingCost = 8;
  // Neighbouring parts are one item, as long as a thread still gets this many.
  static constexpr int64_t kItemsPerThread = 16;

  static int64_t cost_of(int64_t rows, int64_t keys) { return (rows + kReadingCost) * (keys + 1); }

  const char* read_batch() {
    const Tensor &table = op_.tensors[kBlockTable], &lengths = op_.tensors[kSeqLens];
    const char* fault = "attention: query_starts must rise from 0 to the number of tokens";
    const auto add = [&](int64_t i, int64_t first_token, int64_t tokens) {
      const int64_t length = lengths.as<int32_t>()[i];
      if (length < (crosses_ ? 0 : tokens) ||
          length > table.width() * op_.tensors[kCache].shape[2]) {
        fault = "attention: a sequence is shorter than its query or longer than its block table";
        return false;
      }
      requests_.push_back(
          {reinterpret_cast<const int32_t*>(table.row(i)), first_token, tokens, length});
      return true;
    };
    const int64_t most = std::min(table.shape[0], lengths.width());
    const int64_t tokens = op_.tensors[kQuery].shape[0];
    return for_each_request(op_.tensors[kQueryStarts], most, tokens, add) ? nullptr : fault;
  }

  int64_t most_partials() const {
    return op_.shared_bytes / (kv_heads_ * (2 + op_.tensors[kOut].width()) * sizeof(float));
  }

  // Lower tiles read the keys more often, but give more threads something to do.
  int64_t tile_height() const {
    const auto time_with = [&](int64_t height) {
      int64_t total = 0, largest = 0;
      for (const Request& request : requests_) {
        const int64_t rows = request.tokens * group_;
        const int64_t keys = request.length - query_row(request, request.first_token, 0).first_key;
        const int64_t part = std::min(keys, parts.size_at(request.length - 1));
        const bool fits = rows * keys <= most_partials() * part / 2;
        total += (rows + ceil_div(rows, height) * kReadingCost) * keys * kv_heads_;
        const int64_t own = std::min(rows, height),
                      merged = fits ? keys / std::max<int64_t>(part, 1) : 0;
        largest = std::max(largest, cost_of(own, fits ? part : keys) + own * merged * kMergingCost);
      }
      return std::max(total / threads_, largest) + largest / 4;
    };
    int64_t height = 1;
    for (const Request& request : requests_)
      height = std::clamp<int64_t>(request.tokens * group_, height, kTileQueries);
    for (int64_t time = time_with(height), lower; height > 1;
         height = (height + 1) / 2, time = lower)
      if ((lower = time_with((height + 1) / 2)) >= time) break;
    return height;
  }

  void add_tile(const Request& request, Range rows) {
    const int64_t first = request.first_token + rows.begin / group_;
    const int64_t last = request.first_token + (rows.end - 1) / group_;
    Range keys{query_row(request, first, 0).first_key, 0};
    for (int64_t token = op_.tensors[kAhead].present() ? first : last; token <= last; ++token)
      keys.end = std::max(keys.end, query_row(request, token, 0).last_key + 1);
    tiles_.push_back({request, rows, keys});
    head_cost_ += cost_of(rows.size(), keys.size());
  }

  void list_items() {
    const int64_t share = head_cost_ * kv_heads_ / threads_, room = most_partials();
    int64_t spent = 0, counters = 0;
    items_.reserve(tiles_.size() + kItemsPerThread * threads_ / kv_heads_);
    for (Tile& tile : tiles_) {
      const int64_t rows = tile.rows.size();
      if (threads_ > 1 && cost_of(rows, tile.keys.size()) * kTilesPerThread > share) {
        const int64_t count = parts.count(tile.keys);
        if (count > 1 && partials_ + rows * count <= room &&
            (counters + 1) * kv_heads_ <= op_.counters) {
          tile.spread_parts = count, tile.first_partial = partials_, tile.counter = counters++;
          partials_ += rows * count;
        }
      }
      Item item{&tile - tiles_.data(), 0, tile.keys, 0};
      for (int64_t part = 0;; item.first_part = part, item.keys.begin = item.keys.end) {
        for (item.keys.end = tile.spread_parts ? item.keys.begin : tile.keys.end;
             item.keys.end < tile.keys.end &&
             (part == item.first_part || cost_of(rows, item.keys.size()) * kItemsPerThread < share);
             ++part)
          item.keys.end = std::min(tile.keys.end, parts.next_cut(item.keys.end));
        const int64_t cost = cost_of(rows, item.keys.size());
        item.middle = spent + cost / 2, spent += cost;
        items_.push_back(item);
        if (item.keys.end == tile.keys.end) break;
      }
    }
    head_cost_ = spent;
  }

  int64_t first_item_after(int64_t cost) const {
    const auto first = std::partition_point(
        items_.begin(), items_.end(),
        [rest = cost % head_cost_](const Item& item) { return item.middle < rest; });
    return cost / head_cost_ * items_.size() + (first - items_.begin());
  }

  const Op& op_;
  const int64_t threads_, kv_heads_, group_, window_, chunk_;
  const bool crosses_;
  std::vector<Request> requests_;
  std::vector<Tile> tiles_;
  std::vector<Item> items_;
  int64_t head_cost_ = 0, partials_ = 0;  // Of one KV head.
};

}  // namespace cb
