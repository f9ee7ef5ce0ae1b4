#include "runtime/row_tasks.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/team.h"

namespace cb {
namespace {

// With more tokens, the last thread to finish a product would be left with the norms of them all.
constexpr int64_t kMostTokens = 4;
// Calling a kernel costs about as much as so many elements.
constexpr int64_t kLeastElements = 256;
constexpr int64_t kPartsPerThread = 4, kMostParts = 128;
// A tensor of more lines is taken to touch all that lies between them.
constexpr int64_t kMostLines = 1024;

bool writes(const Op& op, size_t tensor) { return op.kernel->writes >> tensor & 1; }

bool overlap(Bytes a, Bytes b) {
  return a.size && b.size && a.data < b.data + b.size && b.data < a.data + a.size;
}

Bytes extent_of(Tensor tensor, Range rows) {
  tensor.data = tensor.row(rows.begin), tensor.shape[0] = rows.size();
  return tensor.extent();
}

// Calls body(bytes) for runs that cover some elements, which are counted along the last dimension
// first. The runs are exact if the lines are contiguous.
template <class Body>
void for_each_run(const Tensor& tensor, Range elements, Body&& body) {
  if (elements.size() == 0) return;
  if (tensor.dense())
    return body(Bytes{tensor.at(elements.begin), elements.size() * size_of(tensor.dtype)});
  if (tensor.ndim == 1) return body(extent_of(tensor, elements));
  Tensor row = tensor;
  std::copy_n(tensor.shape + 1, --row.ndim, row.shape);
  std::copy_n(tensor.stride + 1, row.ndim, row.stride);
  for (int64_t size = row.numel(), i = elements.begin / size; i * size < elements.end; ++i) {
    row.data = tensor.row(i);
    for_each_run(
        row,
        {std::max<int64_t>(0, elements.begin - i * size), std::min(size, elements.end - i * size)},
        body);
  }
}

bool has_few_lines(const Tensor& tensor) { return tensor.numel() <= kMostLines * tensor.width(); }

// Their size is a power of two of grains, so that the parts of successive ops line up.
std::vector<Part> parts_of(const Op& op, int64_t rows, int64_t most) {
  if (rows == 0) return {};
  const int64_t elements = op.tensors[0].numel(1) * rows;
  const Part whole{{0, rows}, {0, op.cut.places}};
  const bool by_rows = op.cut.places == 1 || rows > kMostTokens;
  const int64_t length = by_rows ? rows : op.cut.places;
  int64_t size = by_rows ? 1 : op.cut.grain;
  while (size < length && (elements * size < kLeastElements * length || size * most < length))
    size *= 2;
  std::vector<Part> parts;
  for (int64_t begin = 0; begin < length; begin += size) {
    const Range range{begin, std::min(length, begin + size)};
    parts.push_back(by_rows ? Part{range, whole.places} : Part{whole.rows, range});
  }
  return parts;
}

// Extends `part` if `next` follows it.
bool join(Part& part, const Part& next) {
  const bool same_rows = part.rows.begin == next.rows.begin;
  Range& range = same_rows ? part.places : part.rows;
  const Range& more = same_rows ? next.places : next.rows;
  if (range.end != more.begin) return false;
  range.end = more.end;
  return true;
}

}  // namespace

class RowTasks::Builder {
 public:
  Builder(RowTasks& made, const Op* team_ops, size_t count)
      : made_(made), team_ops_(team_ops, team_ops + count) {
    for (const Op& op : team_ops_)
      if (is_announced(op, 0))
        for_each_run(op.tensors[0], {0, op.tensors[0].numel()}, [&](Bytes run) {
          for_each_cell(run, [](Cell& cell, int64_t) { cell.announced = true; });
        });
  }

  // Whether all that the op needs of the team ops is announced.
  bool can_take(const Op& op) const {
    for (size_t i = 0; i < op.tensors.size(); ++i) {
      const Bytes own = op.tensors[i].extent();
      for (const Op& other : team_ops_)
        for (size_t k = 0; own.size && k < other.tensors.size(); ++k)
          if ((writes(op, i) || writes(other, k)) && !is_announced(other, k) &&
              overlap(own, other.tensors[k].extent()))
            return false;
    }
    return true;
  }

  void take(const Op& op, int64_t rows, int64_t most_parts) {
    for (const Part& part : parts_of(op, rows, std::min(kMostParts, most_parts))) add(op, part);
    ++made_.ops_;
  }

  void finish() {
    for (auto cell = cells_.begin(); cell != cells_.end(); ++cell)
      for (int task : cell->second.awaiting)
        made_.waits_.push_back({cell->first, std::next(cell)->first, task});
    for (size_t task = 0; task < made_.tasks_.size(); ++task)
      if (made_.tasks_[task].awaited == 0) made_.ready_.push_back(task);
  }

 private:
  struct Use {
    const Op* op;
    int task;
    bool writes;
  };
  // The bytes from its key to the next one's, which all have the same history.
  struct Cell {
    bool announced = false;
    std::vector<int> awaiting;
    std::vector<Use> uses;
  };

  static bool is_announced(const Op& op, size_t tensor) {
    return tensor == 0 && op.announces && has_few_lines(op.tensors[0]);
  }

  // Calls body(cell, its size), once cells start and end where the bytes do.
  template <class Body>
  void for_each_cell(Bytes bytes, Body&& body) {
    if (bytes.size == 0) return;
    const auto start_at = [&](const char* address) {
      const auto before = std::prev(cells_.upper_bound(address));
      return before->first == address ? before : cells_.emplace(address, before->second).first;
    };
    const auto end = start_at(bytes.data + bytes.size);
    for (auto cell = start_at(bytes.data); cell != end; ++cell)
      body(cell->second, std::next(cell)->first - cell->first);
  }

  // Calls body(cell, its size, whether it is written) for what a part touches.
  template <class Body>
  void for_each_touched(const Op& op, const Part& part, Body&& body) {
    for (size_t i = 0; i < op.tensors.size(); ++i) {
      const Tensor& tensor = op.tensors[i];
      if (!tensor.present() || tensor.numel() == 0) continue;
      const auto visit = [&](Bytes run) {
        for_each_cell(run, [&](Cell& cell, int64_t size) { body(cell, size, writes(op, i)); });
      };
      if (int64_t(i) >= op.kernel->row_tensors) {
        visit(tensor.extent());
        continue;
      }
      const int64_t size = tensor.numel(1);
      const Range own = op.cut.elements(i, part.places, size);
      const int64_t period = op.cut.elements(i, {0, op.cut.places}, size).size();
      if (part.rows.size() * own.size() > kMostLines * tensor.width())
        visit(extent_of(tensor, part.rows));
      else
        for (int64_t at = part.rows.begin * size; at < part.rows.end * size; at += period)
          for_each_run(tensor, {at + own.begin, at + own.end}, visit);
    }
  }

  void add(const Op& op, const Part& part) {
    std::set<int> earlier;
    for_each_touched(op, part, [&](Cell& cell, int64_t, bool written) {
      for (const Use& use : cell.uses)
        if (use.op != &op && (written || use.writes)) earlier.insert(use.task);
    });
    // A task is later than all that it waits for, so the latest ones may stand for the others.
    std::vector<int> leaders;
    std::vector<bool> done(made_.tasks_.size());
    for (auto task = earlier.rbegin(); task != earlier.rend(); ++task) {
      if (done[*task]) continue;
      leaders.push_back(*task);
      for (int i = 0; i <= *task; ++i) done[i] = done[i] || done_after_[*task][i];
    }
    const int fresh = made_.tasks_.size();
    done.push_back(true);
    int64_t awaited = 0;
    for_each_touched(op, part, [&](Cell& cell, int64_t size, bool) {
      const auto is_done = [&](int task) { return bool(done[task]); };
      if (!cell.announced || std::any_of(cell.awaiting.begin(), cell.awaiting.end(), is_done))
        return;
      cell.awaiting.push_back(fresh);
      awaited += size;
    });
    const int task = awaited == 0 && leaders.size() == 1 ? leaders[0] : fresh;
    if (task == fresh) {
      made_.tasks_.emplace_back().awaited = awaited + leaders.size();
      done_after_.push_back(std::move(done));
      for (int leader : leaders) made_.tasks_[leader].followers.push_back(fresh);
    }
    std::vector<Step>& steps = made_.tasks_[task].steps;
    if (steps.empty() || steps.back().op != &op || !join(steps.back().part, part))
      steps.push_back({&op, part});
    for_each_touched(op, part, [&](Cell& cell, int64_t, bool written) {
      cell.uses.push_back({&op, task, written});
    });
  }

  RowTasks& made_;
  const std::vector<Op> team_ops_;
  std::map<const char*, Cell> cells_{{nullptr, {}}};
  // For each task, which ones have run once it has.
  std::vector<std::vector<bool>> done_after_;
};

RowTasks RowTasks::epilogue(const std::vector<Op>& ops, size_t begin, size_t end,
                            int64_t first_counter) {
  const auto is_row_op = [&](size_t i) { return i < ops.size() && ops[i].kernel->run_rows; };
  const Op& first = ops[begin];
  RowTasks made;
  if (!is_row_op(end) || first.threads == 1 || first.tensors[0].shape[0] > kMostTokens) return made;
  made.first_counter_ = first_counter;
  Builder builder(made, &first, end - begin);
  for (size_t i = end; is_row_op(i) && builder.can_take(ops[i]); ++i)
    builder.take(ops[i], ops[i].tensors[0].shape[0], kPartsPerThread * first.threads);
  builder.finish();
  return made;
}

RowTasks RowTasks::chain(const std::vector<Op>& ops, size_t begin, size_t end, int64_t parts) {
  RowTasks made;
  made.rows_ = ops[begin].tensors[0].shape[0];
  Builder builder(made, nullptr, 0);
  for (size_t i = begin; i < end; ++i) builder.take(ops[i], 1, parts);
  builder.finish();
  return made;
}

void RowTasks::begin(Team& team) const {
  const auto start = [&](int64_t i) {
    run(tasks_[ready_[i % ready_.size()]], i / ready_.size(), team);
  };
  const int64_t count = ready_.size() * rows_;
  if (rows_ > 1) return team.for_each(count, start);
  for (int64_t i = team.thread(); i < count; i += team.size()) start(i);
}

void RowTasks::arrive(Bytes written, Team& team) const {
  const char *begin = written.data, *end = begin + written.size;
  auto wait = std::partition_point(waits_.begin(), waits_.end(),
                                   [&](const Wait& each) { return each.end <= begin; });
  for (; wait != waits_.end() && wait->begin < end; ++wait)
    supply(wait->task, 0, std::min(end, wait->end) - std::max(begin, wait->begin), team);
}

void RowTasks::supply(int task, int64_t row, int64_t amount, Team& team) const {
  if (team.completes(first_counter_ + row * tasks_.size() + task, amount, tasks_[task].awaited))
    run(tasks_[task], row, team);
}

void RowTasks::run(const Task& task, int64_t row, Team& team) const {
  for (const auto& [op, part] : task.steps) {
    op->kernel->run_rows(*op, team, {{row + part.rows.begin, row + part.rows.end}, part.places});
  }
  for (int follower : task.followers) supply(follower, row, 1, team);
}

}  // namespace cb
