// Splits a convolution among threads by recursive bisection. Each cut is across the images, the
// rows or the channels, whichever minimises the work of the busiest thread. After a cut across
// images or rows both halves read the whole weight, and after one across channels the whole input.

#include <algorithm>
#include <utility>
#include <vector>

#include <spool/core/cpu/gemm/gemm.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/partial_sums.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/conv/cpu/methods.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

enum class Cut : std::uint8_t { images, rows, channels };

/// The channels in a vector, below which a piece would waste lanes.
constexpr int64_t channel_unit = 16;

void narrow(Tensor& x, int64_t axis, int64_t begin, int64_t end) {
  if (x.defined()) x = narrow_view(x, axis, begin, end - begin);
}

/// A convolution on views.
struct Piece {
  ConvPass pass;
  Convolution conv;
  ConvTensors tensors;

  /// In parallel_for's operations: the products, and rearranging the tensors for them.
  int64_t work() const {
    const int64_t products = tensors.y.numel() * (tensors.weight.numel() / conv.filters);
    int64_t total = products / (2 * products_per_operation) + tensors.weight.numel();
    for (const Tensor* x : {&tensors.x, &tensors.y})
      total += x->numel() * (x->is_contiguous() ? 1 : 2);
    return total;
  }

  /// Into how many parts it can be cut that way.
  int64_t units(Cut cut) const {
    if (cut == Cut::images) return conv.window.batch;
    if (cut == Cut::rows) {
      const WindowAxis& rows = conv.window.spatial(0);
      if (pass != ConvPass::input_gradient) return rows.output;
      // The rows of x are cut where a window starts.
      const int64_t starts = std::min(rows.output, ceil_div(rows.before + rows.input, rows.stride));
      return starts - rows.before / rows.stride;
    }
    if (conv.groups > 1) return conv.groups;
    return (pass == ConvPass::input_gradient ? conv.window.channels : conv.filters) / channel_unit;
  }

  /// The units [begin, end) of those.
  Piece part(Cut cut, int64_t begin, int64_t end) const {
    Piece piece = *this;
    if (cut == Cut::images) piece.keep_images(begin, end);
    if (cut == Cut::rows && pass == ConvPass::input_gradient) {
      piece.keep_input_rows(begin, end, units(cut));
    } else if (cut == Cut::rows) {
      piece.keep_output_rows(begin, end);
    }
    if (cut == Cut::channels) piece.keep_channels(begin, end, units(cut));
    return piece;
  }

 private:
  bool is_channels_last() const { return conv.window.layout == Layout::channels_last; }

  void keep_images(int64_t begin, int64_t end) {
    conv.window.batch = end - begin;
    tensors = tensors.images(begin, end - begin);
  }

  void keep_output_rows(int64_t begin, int64_t end) {
    WindowAxis& rows = conv.window.spatial(0);
    const int64_t top = begin * rows.stride - rows.before;
    const int64_t bottom = (end - 1) * rows.stride - rows.before + rows.extent();
    const int64_t first = std::max<int64_t>(top, 0);
    const int64_t last = std::min(bottom, rows.input);
    rows = {last - first,  end - begin, rows.kernel,  rows.stride,
            rows.dilation, first - top, bottom - last};
    narrow(tensors.x, is_channels_last() ? 1 : 2, first, last);
    narrow(tensors.y, is_channels_last() ? 1 : 2, begin, end);
  }

  /// It keeps every window that reaches those rows, so neighbouring pieces share some of y.
  void keep_input_rows(int64_t begin, int64_t end, int64_t units) {
    WindowAxis& rows = conv.window.spatial(0);
    const auto window_at = [&](int64_t unit) { return unit + rows.before / rows.stride; };
    const auto start_of = [&](int64_t window) { return window * rows.stride - rows.before; };
    const int64_t overlap = (rows.extent() - 1) / rows.stride;
    const int64_t first = begin == 0 ? 0 : start_of(window_at(begin));
    const int64_t last = end == units ? rows.input : start_of(window_at(end));
    const int64_t top = begin == 0 ? 0 : std::max<int64_t>(window_at(begin) - overlap, 0);
    const int64_t bottom = end == units ? rows.output : window_at(end);
    const int64_t after = std::max<int64_t>(start_of(bottom - 1) + rows.extent() - last, 0);
    rows = {last - first,  bottom - top,          rows.kernel, rows.stride,
            rows.dilation, first - start_of(top), after};
    narrow(tensors.x, is_channels_last() ? 1 : 2, first, last);
    narrow(tensors.y, is_channels_last() ? 1 : 2, top, bottom);
  }

  void keep_channels(int64_t begin, int64_t end, int64_t units) {
    const int64_t axis = is_channels_last() ? conv.window.rank + 1 : 1;
    const bool is_grouped = conv.groups > 1;
    const auto range = [&](int64_t& count) {
      const int64_t unit = is_grouped ? count / units : channel_unit;
      const std::pair bounds(begin * unit, end == units ? count : end * unit);
      count = bounds.second - bounds.first;
      return bounds;
    };
    if (is_grouped || pass == ConvPass::input_gradient) {
      const auto [first, last] = range(conv.window.channels);
      narrow(tensors.x, axis, first, last);
      if (!is_grouped) narrow(tensors.weight, 1, first, last);
    }
    if (is_grouped || pass != ConvPass::input_gradient) {
      const auto [first, last] = range(conv.filters);
      narrow(tensors.y, axis, first, last);
      narrow(tensors.weight, 0, first, last);
      narrow(tensors.bias, 0, first, last);
    }
    if (is_grouped) conv.groups = end - begin;
  }
};

struct Plan {
  std::vector<Piece> pieces;
  /// For the weight's gradient. Each holds some whole filters.
  std::vector<PartialSum> sums;

  void add(const Piece& whole, int64_t threads) {
    const int64_t fewer = threads / 2;
    // The halves that would take least time, if that is less than the whole would on one thread.
    std::vector<Piece> best;
    Cut best_cut = Cut::images;
    int64_t least = whole.work();
    for (const Cut cut : {Cut::images, Cut::rows, Cut::channels}) {
      const int64_t units = whole.units(cut);
      if (fewer == 0 || units < 2) continue;
      const int64_t middle = std::max<int64_t>(units * fewer / threads, 1);
      std::vector halves{whole.part(cut, 0, middle), whole.part(cut, middle, units)};
      const int64_t time = std::max(halves[0].work() / fewer, halves[1].work() / (threads - fewer));
      if (time >= least) continue;
      best = std::move(halves);
      best_cut = cut;
      least = time;
    }
    if (best.empty()) return pieces.push_back(whole);

    Tensor& term = best[1].tensors.weight;
    const bool is_summed = whole.pass == ConvPass::weight_gradient && best_cut != Cut::channels;
    if (is_summed) term = allocate(term.shape(), term);
    add(best[0], fewer);
    add(best[1], threads - fewer);
    if (is_summed) sums.push_back({whole.tensors.weight, term});
  }
};

}  // namespace

void convolve_in_pieces(ConvPass pass, const Convolution& conv, const ConvTensors& tensors,
                        void (*method)(ConvPass, const Convolution&, const ConvTensors&)) {
  const Piece whole{pass, conv, tensors};
  Plan plan;
  plan.add(whole, threads_for(whole.work()));
  parallel_for_each(std::ssize(plan.pieces), work_per_thread, [&](int64_t i) {
    ConvTensors own = plan.pieces[i].tensors;
    Tensor& result = own.result(pass);
    const Tensor target = result;
    if (!target.is_contiguous()) result = allocate(target.shape(), target);
    for (Tensor* x : {&own.x, &own.weight, &own.y}) *x = packed(*x);
    method(pass, plan.pieces[i].conv, own);
    if (!result.is(target)) copy(target, result);
  });
  add_partial_sums(plan.sums, tensors.weight.numel() / conv.filters);
}

}  // namespace spool::detail::cpu
