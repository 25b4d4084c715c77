// Each thread takes a range of tiles, and has scratch of its own for the locals and for its part of
// each sum. The parts are added in order, so the bits depend only on the thread count.
#include <spool/transforms/detail/compile/tile_loop.h>

#include <algorithm>
#include <unordered_map>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/partial_sums.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/core/threads.h>

namespace spool::detail::compiling {
namespace {

/// Stands for the slot of a view whose offset is into a thread's scratch.
constexpr Slot in_scratch = View::number - 1;

class TileLoop final : public Step {
 public:
  TileLoop(const Program& program, Tiles tiles, FunctionRef<View(const View&)> schedule)
      : body_(std::move(tiles.body)),
        rows_(tiles.tiling.rows),
        height_(tiles.tiling.height),
        threads_(std::min<std::int64_t>(thread_count(), ceil_div(rows_, height_))) {
    std::unordered_map<BufferId, Local> locals;
    for (const BufferId id : tiles.locals)
      locals[id].bytes = program.buffers[id].bytes / rows_ * height_;
    for (const Instruction& instruction : body_) {
      for_each_buffer_use(instruction, [&](const Use& use) {
        if (const auto local = locals.find(use.view.buffer); local != locals.end())
          ++local->second.uses_left;
      });
    }
    Packer packer;
    for (Instruction& instruction : body_) lay_out(program, instruction, locals, packer, schedule);
    scratch_bytes_ = ceil_div(packer.size(), 64) * 64;
    for (Sum& sum : sums_) {
      sum.total =
          std::exchange(scratch_bytes_, scratch_bytes_ + ceil_div(sum.type.bytes(), 64) * 64);
    }
  }

  void run(Frame& frame) override {
    std::vector<Ref<Storage>> scratch(threads_);
    for (Ref<Storage>& own : scratch) own = Storage::allocate(scratch_bytes_, Device::cpu());
    const std::int64_t tiles = ceil_div(rows_, height_);
    parallel_for_each(threads_, work_per_thread, [&](std::int64_t thread) {
      const std::int64_t first = tiles * thread / threads_;
      for (std::int64_t tile = first; tile < tiles * (thread + 1) / threads_; ++tile) {
        run_tile(frame, scratch[thread], tile * height_, tile == first);
      }
    });
    for (const Sum& sum : sums_) {
      const Tensor total = sum.total_in(scratch[0]);
      SmallVector<cpu::PartialSum, 4> others;
      for (std::int64_t thread = 1; thread < threads_; ++thread)
        others.emplace_back(cpu::PartialSum{total, sum.total_in(scratch[thread])});
      cpu::add_partial_sums(others, total.numel());
      copy(frame.tensor(sum.out), total);
    }
  }

 private:
  struct Local {
    std::int64_t bytes = 0;
    std::int64_t offset = -1;
    int uses_left = 0;
  };
  struct Sum {
    View out;
    ViewType type;
    std::int64_t total = 0;  ///< Where in a thread's scratch.

    Tensor total_in(const Ref<Storage>& scratch) const {
      return tensor_at(scratch, scratch->data + total, type);
    }
  };

  static bool is_sum(const Use& use) { return use.cut == Cut::sum || use.cut == Cut::wide_sum; }

  void lay_out(const Program& program, Instruction& instruction,
               std::unordered_map<BufferId, Local>& locals, Packer& packer,
               FunctionRef<View(const View&)> schedule) {
    std::vector<Local> finished;
    for_each_buffer_use(instruction, [&](Use& use) {
      const auto entry = locals.find(use.view.buffer);
      if (is_sum(use)) {
        ViewType type = program.type(use.view);
        if (use.cut == Cut::wide_sum) type.dtype = DType::float64;
        finished.push_back({type.bytes(), packer.take(type.bytes())});
        sums_.push_back({schedule(use.view), std::move(type)});
        use.view = {in_scratch, use.view.type, finished.back().offset};
      } else if (entry == locals.end()) {
        use.view = schedule(use.view);
      } else {
        Local& local = entry->second;
        if (local.offset < 0) local.offset = packer.take(local.bytes);
        if (--local.uses_left == 0) finished.push_back(local);
        use.view = {in_scratch, use.view.type, use.view.offset + local.offset};
      }
    });
    for (const Local& local : finished) packer.give_back(local.offset, local.bytes);
  }

  void run_tile(const Frame& frame, const Ref<Storage>& scratch, std::int64_t first_row,
                bool is_first) const {
    const Sum* next_sum = sums_.data();
    for (const Instruction& instruction : body_) {
      SmallVector<Tensor, 8> tensors;
      SmallVector<std::pair<const Sum*, Tensor>, 2> terms;
      for (const Use& use : instruction.uses) {
        if (!use.view.is_tensor() || !is_sum(use)) {
          tensors.emplace_back(tile_of(frame, scratch, use, first_row));
          continue;
        }
        const Sum& sum = *next_sum++;
        tensors.emplace_back(is_first
                                 ? sum.total_in(scratch)
                                 : tensor_at(scratch, scratch->data + use.view.offset, sum.type));
        if (!is_first) terms.emplace_back(&sum, tensors.end()[-1]);
      }
      run_on(*frame.program, instruction, tensors);
      for (const auto& [sum, term] : terms) accumulate(sum->total_in(scratch), term);
    }
  }

  /// A kernel on the CPU needs nothing of a tensor's storage. Every tile holds the thread's own
  /// scratch instead, so that threads do not contend for a reference count.
  Tensor tile_of(const Frame& frame, const Ref<Storage>& scratch, const Use& use,
                 std::int64_t first_row) const {
    const View& view = use.view;
    if (!view.is_tensor()) return {};
    if (use.cut == Cut::whole)
      return tensor_at(scratch, frame.bases[view.buffer] + view.offset, frame.program->type(view));
    ViewType type = frame.program->type(view);
    const auto axis = static_cast<std::int64_t>(use.cut);
    const std::int64_t per_row = type.shape[axis] / rows_;
    type.shape[axis] = per_row * std::min(height_, rows_ - first_row);
    type.numel = type.shape.numel();
    type.is_contiguous = is_row_major(type.shape, type.strides);
    if (view.buffer == in_scratch) return tensor_at(scratch, scratch->data + view.offset, type);
    const std::int64_t skipped = first_row * per_row * type.strides[axis] * size_of(type.dtype);
    return tensor_at(scratch, frame.bases[view.buffer] + view.offset + skipped, type);
  }

  std::vector<Instruction> body_;
  std::int64_t rows_;
  std::int64_t height_;
  std::int64_t threads_;
  std::vector<Sum> sums_;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_tile_loop(const Program& program, Tiles tiles,
                                     FunctionRef<View(const View&)> schedule) {
  return std::make_unique<TileLoop>(program, std::move(tiles), schedule);
}

void run_in_tiles(const Program& program, const Instruction& instruction, TensorList tensors) {
  Frame frame{&program};
  Tiles tiles{{}, {}, *instruction.tiling};  // NOLINT(bugprone-unchecked-optional-access)
  Instruction& own = tiles.body.emplace_back(
      Instruction{instruction.name, std::get<std::shared_ptr<const Kernel>>(instruction.work),
                  instruction.uses});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    own.uses[i].view = {static_cast<Slot>(frame.bases.size()), own.uses[i].view.type};
    frame.storages.push_back(body_of(tensors[i]).storage);
    frame.bases.push_back(body_of(tensors[i]).data);
  }
  TileLoop(program, std::move(tiles), [](const View& view) { return view; }).run(frame);
}

}  // namespace spool::detail::compiling
