// All-reduce, all-gather, reduce-scatter, send and receive among the ranks of one host.
#include "kernels/lines.h"
#include "runtime/segment.h"

namespace cb {
namespace {

constexpr const char* kAbandoned = "another rank has failed or ended, so the step cannot complete";
constexpr int64_t kSlotValues = Segment::kSlotBytes / sizeof(float);
// Less than this is not worth another thread's cache misses.
constexpr int64_t kValuesPerThread = 4096;

enum { kOut, kX, kSegment };

// Cuts the values of a [rows, width] tensor into turns that fit a slot, and each turn into runs of
// one row for this thread. `give` puts a run into our slot, and once all ranks have given theirs,
// `take` reads it. Both get (row, column, count, place in the slot, turn).
template <class Give, class Take>
void in_turns(const Op& op, Team& team, int64_t rows, int64_t width, int64_t room, Give&& give,
              Take&& take) {
  const Segment segment(op, kSegment);
  Signal& own = segment.written(segment.lane(segment.rank));
  bool& complete = *team.shared<bool>(op);
  uint32_t turn = own.count.load();
  for (int64_t start = 0; start < rows * width; start += room, ++turn) {
    const int64_t size = std::min(room, rows * width - start);
    const int64_t share = std::max(kValuesPerThread, ceil_div(size, team.size()));
    const auto each_run = [&](auto&& body) {
      const int64_t end = std::min(size, share * (team.thread() + 1));
      for (int64_t i = share * team.thread(), count; i < end; i += count) {
        const int64_t column = (start + i) % width;
        count = std::min(width - column, end - i);
        body((start + i) / width, column, count, i, turn);
      }
    };
    each_run(give);
    team.barrier();
    if (team.thread() == 0) {
      Segment::raise(own);
      complete = true;
      for (int64_t peer = 0; complete && peer < segment.ranks; ++peer)
        complete = segment.await(segment.written(segment.lane(peer)), turn + 1);
    }
    team.barrier();
    if (!complete) return team.fail(kAbandoned);
    each_run(take);
  }
}

float* values(const Segment& segment, int64_t rank, uint32_t turn) {
  return reinterpret_cast<float*>(segment.slot(segment.lane(rank), turn));
}

// x is [rows, parts, width], and a rank sums its own part, or the only one. Every rank adds in
// float32 and in the order of the ranks, so all get the same bits.
void run_reduce(const Op& op, Team& team) {
  const Segment segment(op, kSegment);
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX];
  const int64_t parts = x.shape[1], room = kSlotValues / parts;
  float* total = team.scratch<float>(std::min(room, x.width()));
  const auto give = [&](int64_t row, int64_t column, int64_t count, int64_t at, uint32_t turn) {
    for (int64_t part = 0; part < parts; ++part)
      widen_line(x.dtype, x.at(row * x.stride[0] + part * x.stride[1] + column), count,
                 values(segment, segment.rank, turn) + part * room + at);
  };
  const auto take = [&](int64_t row, int64_t column, int64_t count, int64_t at, uint32_t turn) {
    at += segment.rank % parts * room;
    const float* so_far = values(segment, 0, turn) + at;
    for (int64_t peer = 1; peer < segment.ranks; ++peer, so_far = total)
      map(count, [](F a, F b) { return a + b; }, total, so_far, values(segment, peer, turn) + at);
    char* to = out.at(row * out.stride[0] + column);
    write_line(out.dtype, to, count, so_far);
    team.wrote(to, count * size_of(out.dtype));
  };
  in_turns(op, team, x.shape[0], x.width(), room, give, take);
}

void check_reduce(Op& op) {
  Segment::check(op, kSegment);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 3);
  op.require(x.shape[0] == out.shape[0] && x.width() == out.width() &&
                 (x.shape[1] == 1 || x.shape[1] == op.ints[1]),
             "x must be [rows, 1 or ranks, width], and out [rows, width]");
  op.shared_bytes = sizeof(bool), op.nanoseconds = x.numel(), op.announces = true;
}

void run_gather(const Op& op, Team& team) {
  const Segment segment(op, kSegment);
  const Tensor &out = op.tensors[kOut], &x = op.tensors[kX];
  const auto give = [&](int64_t row, int64_t column, int64_t count, int64_t at, uint32_t turn) {
    widen_line(x.dtype, x.at(row * x.stride[0] + column), count,
               values(segment, segment.rank, turn) + at);
  };
  const auto take = [&](int64_t row, int64_t column, int64_t count, int64_t at, uint32_t turn) {
    for (int64_t peer = 0; peer < segment.ranks; ++peer)
      write_line(out.dtype, out.at(row * out.stride[0] + peer * out.stride[1] + column), count,
                 values(segment, peer, turn) + at);
  };
  in_turns(op, team, x.shape[0], x.width(), kSlotValues, give, take);
}

void check_gather(Op& op) {
  Segment::check(op, kSegment);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 3);
  const Tensor& x = op.need_lines(kX, "x", kFloats, 2);
  op.require(out.shape[0] == x.shape[0] && out.shape[1] == op.ints[1] && out.width() == x.width(),
             "x must be [rows, width], and out [rows, ranks, width]");
  op.shared_bytes = sizeof(bool), op.nanoseconds = out.numel();
}

enum { kBytes, kLink };

// Messages have no frame: the receiver must ask for as many bytes as were sent.
template <bool Sends>
void run_transfer(const Op& op, Team& team) {
  if (team.thread() != 0) return;
  const Segment segment(op, kLink);
  const Tensor& bytes = op.tensors[kBytes];
  const int64_t peer = op.ints[2];
  const int64_t lane = Sends ? segment.lane(segment.rank, peer) : segment.lane(peer, segment.rank);
  Signal& own = Sends ? segment.written(lane) : segment.read(lane);
  Signal& other = Sends ? segment.read(lane) : segment.written(lane);
  for (int64_t done = 0; done < bytes.width(); done += Segment::kSlotBytes) {
    const uint32_t turn = own.count.load();
    if (!segment.await(other, Sends ? turn - 1 : turn + 1)) return team.fail(kAbandoned);
    char *slot = segment.slot(lane, turn), *data = bytes.data + done;
    std::memcpy(Sends ? slot : data, Sends ? data : slot,
                std::min(Segment::kSlotBytes, bytes.width() - done));
    Segment::raise(own);
  }
}

void check_transfer(Op& op) {
  Segment::check(op, kLink);
  op.need_lines(kBytes, "the bytes", only(Dtype::u8), 1);
  op.require(op.ints[2] >= 0 && op.ints[2] < op.ints[1] && op.ints[2] != op.ints[0],
             "the peer must be another rank of the group");
  op.nanoseconds = 0;  // More threads would not help.
}

// Answers a query: the bytes of a segment for this many ranks, and the most ranks there can be.
void run_size(const Op& op, Team&, Part) {
  store_as(op.tensors[0].data,
           std::array<int64_t, 2>{Segment::bytes(op.ints[0]), Segment::kMostRanks});
}

void check_size(Op& op) {
  const Tensor& sizes = op.need_lines(0, "sizes", only(Dtype::i64), 2);
  op.require(sizes.shape[0] == 1 && sizes.width() == 2, "there are two sizes");
  op.require(op.ints[0] >= 1 && op.ints[0] <= 1 << 16, "the number of ranks is out of range");
}

// Ints: this rank; the number of ranks; for a transfer, the peer.
constexpr int64_t kWrites = 1 << kOut | 1 << kSegment;
const Register reduce_ranks({"reduce_ranks", kWrites, 0, check_reduce, run_reduce, nullptr});
const Register gather_ranks({"gather_ranks", kWrites, 0, check_gather, run_gather, nullptr});
const Register send({"send", 1 << kLink, 0, check_transfer, run_transfer<true>, nullptr});
const Register receive({"receive", 1 << kBytes | 1 << kLink, 0, check_transfer, run_transfer<false>,
                        nullptr});
const Register segment_size({"segment_size", 1, 1, check_size, nullptr, run_size});

}  // namespace
}  // namespace cb
