// The forward-backward algorithm, with a vector across the lattice and a thread for each sample.
//
// The lattice alternates blanks and labels, which are kept in separate arrays so that every lane
// does the same work. Position p pairs blank p with the label that a sweep meets next: label p
// going forward, and label p - 1 going back. The other of those two labels feeds the pair.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/ctc/cpu/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/ctc/cpu/loss.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/ops/ctc/cpu/scaled-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using std::int64_t;

/// Prefetches into the L2 cache, which allows more outstanding misses than L1. A sample's frames,
/// or a frame's samples, lie too far apart for the hardware prefetcher.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

/// The same for up to a page of a row.
template <class T>
HWY_INLINE void prefetch(const T* row, int64_t count) {
  constexpr int64_t line = 64 / sizeof(T);
  for (int64_t i = 0; i < std::min(count, 64 * line); i += line) prefetch(row + i);
}

/// Prefetches the row `next` meanwhile, so that the exponentials hide the wait for it.
template <class T>
CtcNormalizer<T> normalize_logits(const T* logits, int64_t classes, const T* next) {
  const hn::ScalableTag<T> d;
  constexpr int64_t lanes = hn::MaxLanes(hn::ScalableTag<T>());
  auto peaks = hn::Set(d, logits[0]);
  int64_t c = 0;
  for (; c + lanes <= classes; c += lanes) peaks = hn::Max(peaks, hn::LoadU(d, logits + c));
  T peak = hn::GetLane(hn::MaxOfLanes(d, peaks));
  for (; c < classes; ++c) peak = std::max(peak, logits[c]);

  auto totals = hn::Zero(d);
  simd::for_each_portion(d, classes, [&](auto at) HWY_ATTR {
    prefetch(next + at.offset);
    const auto terms = simd::exp(d, hn::Sub(at.load(logits), hn::Set(d, peak)));
    totals = hn::Add(totals, at.zero_unused(terms));
  });
  return {peak, hn::GetLane(hn::SumOfLanes(d, totals))};
}

template <class T>
CtcNormalizer<T> check_log_probs(const T* log_probs, const CtcTarget& target) {
  const bool is_valid = std::all_of(target.classes, target.classes + target.slot_count,
                                    [&](int64_t c) { return log_probs[c] < T(INFINITY); });
  return {0, is_valid ? T(1) : T(NAN)};
}

/// Solves one sample after another, in memory of its own.
template <class T>
class Lattice {
 public:
  Lattice(const CtcSolution& solution, const CtcProblem& problem)
      : scores_(problem.scores),
        targets_(problem.targets.rows()),
        from_logits_(problem.from_logits),
        losses_(solution.losses.data<T>()) {
    int64_t room = (working_rows * arrays_per_row) * pitch_for(targets_.longest);
    if (solution.posteriors.defined()) {
      normalizers_ = reinterpret_cast<CtcNormalizer<T>*>(solution.normalizers.data<T>());
      posteriors_ = solution.posteriors.data<T>();
      for (int64_t b = 0; b < scores_.batch; ++b) {
        const CtcTarget target = targets_[b];
        const int64_t rows = working_rows + (target.fits ? target.frames : 0);
        room = std::max(room, rows * arrays_per_row * pitch_for(target.length));
      }
    }
    memory_ = allocate({room}, solution.losses);
    rows_ = memory_.data<T>();
  }

  void solve(int64_t sample) {
    sample_ = sample;
    target_ = targets_[sample];
    losses_[sample] = INFINITY;
    if (!target_.fits) return;
    pitch_ = pitch_for(target_.length);
    // Lanes past either end of the labels read the blank. Their results never count.
    classes_.assign(pitch_, target_.blank());
    for (int64_t i = 0; i < target_.length; ++i) classes_[lanes + i] = target_.label(i);

    losses_[sample] = static_cast<T>(sweep_forward());
    if (posteriors_ != nullptr && std::isfinite(losses_[sample])) sweep_back();
  }

 private:
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  using Value = Scaled<T>;
  static constexpr int64_t lanes = hn::MaxLanes(D());
  static constexpr int64_t arrays_per_row = 6;
  static constexpr int64_t working_rows = 2;
  /// Exponents stay exact if their common part is taken out this often.
  static constexpr int64_t frames_between_shifts = 64;

  struct Row {
    ScaledArray<T> blanks;
    ScaledArray<T> labels;
    /// The frame's probability of each label, and in the vector before those that of the blank.
    /// With them in the history, the sweep back does not read the scores again.
    ScaledArray<T> emissions;
  };
  struct Pair {
    Value blank;
    Value label;
  };
  /// Whole vectors of positions.
  struct Band {
    int64_t begin;
    int64_t end;
  };

  /// An array has a vector's room before its positions, for the label before the first.
  static int64_t pitch_for(int64_t length) { return (ceil_div(length + 1, lanes) + 1) * lanes; }

  Row row(int64_t index) const {
    T* first = rows_ + index * arrays_per_row * pitch_ + lanes;
    return {{first, first + pitch_},
            {first + 2 * pitch_, first + 3 * pitch_},
            {first + 4 * pitch_, first + 5 * pitch_}};
  }
  Row current() const { return row(0); }
  Row products() const { return row(1); }
  Row history(int64_t t) const { return row(working_rows + t); }

  /// Serves both sweeps. Lanes outside the true band hold zero in one and so drop out of products.
  Band band(int64_t t) const {
    return {target_.band_first(t) / lanes * lanes, (target_.band_last(t + 1) / lanes + 1) * lanes};
  }

  /// Puts all the probability on one blank.
  void start_at(int64_t blank) const {
    const Row now = current();
    for (int64_t p = -1; p < pitch_ - lanes; ++p) {
      now.blanks.set_zero(p);
      now.labels.set_zero(p);
    }
    now.blanks.exponents[blank] = 0;
  }

  /// Moves the pairs of one vector on by a frame. `own` is the offset of their labels, 0 or -1.
  /// Returns what entered them, before the frame's probabilities.
  template <int own>
  static HWY_INLINE Pair advance(const Row& now, const hwy::MakeSigned<T>* classes, int64_t p,
                                 Pair probability) {
    constexpr int other = -1 - own;
    const hn::RebindToSigned<D> di;
    const auto repeats =
        hn::RebindMask(D(), hn::Eq(hn::LoadU(di, classes + p), hn::LoadU(di, classes + p - 1)));
    const Value blank = now.blanks.load(p);
    const Value into_blank = blank.plus(now.labels.load(p + other));
    const Value into_label =
        now.labels.load(p + own).plus(Value::select(repeats, blank, into_blank));

    now.blanks.store(into_blank.times(probability.blank).normalized(), p);
    now.labels.store(into_label.times(probability.label).normalized(), p + own);
    return {into_blank, into_label};
  }

  /// Divides the current row by its band's largest power of two, and returns the exponent.
  T shift(const Band& active) const {
    const Row now = current();
    T largest = -INFINITY;
    for (int64_t p = active.begin; p < active.end; ++p) {
      largest = std::max({largest, now.blanks.exponents[p], now.labels.exponents[p]});
    }
    if (!std::isfinite(largest)) return 0;
    for (int64_t p = active.begin - 1; p < active.end; ++p) {
      now.blanks.exponents[p] -= largest;
      now.labels.exponents[p] -= largest;
    }
    return largest;
  }

  /// A gather and an exponential have long latencies, which overlap best in loops of their own.
  void write_emissions(ScaledArray<T> emissions, Band active, const T* scores, T peak) const {
    const auto* classes = classes_.data() + lanes;
    T* const logs = emissions.exponents;
    for (int64_t p = active.begin; p < active.end; p += lanes) {
      const auto own = hn::LoadU(hn::RebindToSigned<D>(), classes + p);
      hn::StoreU(hn::Sub(hn::GatherIndex(D(), scores, own), hn::Set(D(), peak)), D(), logs + p);
    }
    emissions.store(Value::exp(hn::Set(D(), scores[target_.blank()] - peak)), -lanes);
    for (int64_t p = active.begin; p < active.end; p += lanes) {
      emissions.store(Value::exp(hn::LoadU(D(), logs + p)), p);
    }
    if (active.begin > 0) emissions.set_zero(active.begin - 1);
  }

  /// Returns the loss.
  double sweep_forward() const {
    const Row now = current();
    const auto* classes = classes_.data() + lanes;
    double log_totals = 0;
    double shifted = 0;
    start_at(0);
    for (int64_t t = 0; t < target_.frames; ++t) {
      const T* scores = scores_.row(t, sample_);
      const T* next = scores_.row(t + 1 < target_.frames ? t + 1 : t, sample_);
      if (!from_logits_) prefetch(next, scores_.classes);
      const CtcNormalizer<T> normalizer = from_logits_
                                              ? normalize_logits(scores, scores_.classes, next)
                                              : check_log_probs(scores, target_);
      if (std::isnan(normalizer.total)) return NAN;
      log_totals += std::log(double{normalizer.total});

      const Band active = band(t);
      const ScaledArray<T> emissions = (posteriors_ != nullptr ? history(t) : now).emissions;
      write_emissions(emissions, active, scores, normalizer.peak);
      const Value blank = emissions.load(-lanes);
      // Downward, so that each vector is fed by labels of the frame before.
      for (int64_t p = active.end - lanes; p >= active.begin; p -= lanes) {
        advance<0>(now, classes, p, {blank, emissions.load(p)});
      }
      if (posteriors_ != nullptr) save_alphas(t, active, normalizer);
      if ((t + 1) % frames_between_shifts == 0) shifted += shift(active);
    }

    const auto last_of = [&](const ScaledArray<T>& array, int64_t at) HWY_ATTR {
      return Value{hn::Set(D(), array.mantissas[at]), hn::Set(D(), array.exponents[at])};
    };
    const Value total =
        last_of(now.blanks, target_.length).plus(last_of(now.labels, target_.length - 1));
    const double loss = log_totals - std::log(double{hn::GetLane(total.mantissa)}) -
                        (shifted + hn::GetLane(total.exponent)) * std::numbers::ln2;
    return from_logits_ && loss < 0 ? 0 : loss;
  }

  void save_alphas(int64_t t, const Band& active, CtcNormalizer<T> normalizer) const {
    normalizers_[sample_ * scores_.frames + t] = normalizer;
    const Row now = current();
    const Row kept = history(t);
    kept.labels.set_zero(active.begin - 1);
    for (int64_t p = active.begin; p < active.end; p += lanes) {
      kept.blanks.store(now.blanks.load(p), p);
      kept.labels.store(now.labels.load(p), p);
    }
  }

  void sweep_back() const {
    const Row now = current();
    const Row through = products();
    const auto* classes = classes_.data() + lanes;
    start_at(target_.length);
    for (int64_t t = target_.frames - 1; t >= 0; --t) {
      const Row before = history(t);
      const Value blank = before.emissions.load(-lanes);
      const Band active = band(t);
      V largest = hn::Set(D(), -INFINITY);
      for (int64_t p = active.begin; p < active.end; p += lanes) {
        const Pair after = advance<-1>(now, classes, p, {blank, before.emissions.load(p - 1)});
        const Pair both{after.blank.times(before.blanks.load(p)),
                        after.label.times(before.labels.load(p - 1))};
        through.blanks.store(both.blank, p);
        through.labels.store(both.label, p);
        largest = hn::Max(largest, hn::Max(both.blank.exponent, both.label.exponent));
      }
      write_posteriors(t, active, hn::MaxOfLanes(D(), largest));
      if (t % frames_between_shifts == 0) shift(active);
    }
  }

  /// Each frame is divided by its own total, so that no error builds up from frame to frame.
  void write_posteriors(int64_t t, const Band& active, V largest) const {
    const Row through = products();
    T* shares = through.labels.mantissas;
    V blank_sums = hn::Zero(D());
    V label_sums = hn::Zero(D());
    for (int64_t p = active.begin; p < active.end; p += lanes) {
      const V share = through.labels.load(p).relative_to(largest);
      hn::StoreU(share, D(), shares + p);
      label_sums = hn::Add(label_sums, share);
      blank_sums = hn::Add(blank_sums, through.blanks.load(p).relative_to(largest));
    }
    const T blank_total = hn::GetLane(hn::SumOfLanes(D(), blank_sums));
    const T total = blank_total + hn::GetLane(hn::SumOfLanes(D(), label_sums));
    const T scale = total > 0 ? 1 / total : 0;

    T* posteriors = posteriors_ + (sample_ * scores_.frames + t) * targets_.most_slots;
    std::fill_n(posteriors, target_.slot_count, 0);
    posteriors[0] = blank_total * scale;
    const int64_t end = target_.band_last(t + 1);
    for (int64_t i = target_.band_first(t); i < end; ++i) {
      posteriors[target_.slots[i]] += shares[i + 1] * scale;
    }
  }

  CtcFrames<T> scores_;
  CtcTargetRows targets_;
  bool from_logits_;
  T* losses_;
  CtcNormalizer<T>* normalizers_ = nullptr;
  T* posteriors_ = nullptr;
  Tensor memory_;
  T* rows_;

  int64_t sample_ = 0;
  CtcTarget target_{};
  int64_t pitch_ = 0;
  std::vector<hwy::MakeSigned<T>> classes_;
};

/// Replaces the gradient of a frame's likeliest class, if the target has it: see confident_total.
template <class T>
void balance_frame(T* gradient, const T* logits, T peak, int64_t classes, const CtcTarget& target) {
  const std::int32_t* const end = target.classes + target.slot_count;
  const std::int32_t* likeliest =
      std::find_if(target.classes, end, [&](int64_t c) { return logits[c] == peak; });
  if (likeliest == end) return;
  gradient[*likeliest] = 0;
  const hn::ScalableTag<T> d;
  auto sums = hn::Zero(d);
  simd::for_each_portion(d, classes,
                         [&](auto at) HWY_ATTR { sums = hn::Add(sums, at.load(gradient)); });
  gradient[*likeliest] = 0 - hn::GetLane(hn::SumOfLanes(d, sums));
}

template <class T>
void write_gradient(const CtcFrames<T>& dx, const CtcGradientInputs<T>& in) {
  const bool time_major = dx.frame_stride > dx.sample_stride;
  constexpr int64_t lead = (4 << 10) / sizeof(T);

  const auto write_row = [&](int64_t t, int64_t b) HWY_ATTR {
    const CtcTarget target = in.targets[b];
    T* out = dx.row(t, b);
    if (const T loss = in.losses[b]; t >= target.frames || !std::isfinite(loss)) {
      std::fill_n(out, dx.classes, t < target.frames && std::isnan(loss) ? loss : 0);
      return;
    }
    const int64_t frame = b * dx.frames + t;
    const CtcNormalizer<T> normalizer = in.normalizers[frame];
    const T incoming = in.dlosses[b];
    const T* logits = in.scores.row(t, b);
    const T* shares = in.posteriors + frame * in.targets.most_slots;
    if (t + 1 < target.frames) prefetch(shares + in.targets.most_slots, target.slot_count);
    if (in.from_logits) {
      const hn::ScalableTag<T> d;
      const auto peak = hn::Set(d, normalizer.peak);
      const auto scale = hn::Set(d, incoming / normalizer.total);
      simd::for_each_portion(d, dx.classes, [&](auto at) HWY_ATTR {
        prefetch(logits + at.offset + lead);
        prefetch(out + at.offset + lead);
        at.store(hn::Mul(simd::exp(d, hn::Sub(at.load(logits), peak)), scale), out);
      });
    } else {
      std::fill_n(out, dx.classes, 0);
    }
    for (int64_t slot = 0; slot < target.slot_count; ++slot) {
      out[target.classes[slot]] -= incoming * shares[slot];
    }
    if (in.from_logits && normalizer.total < confident_total) {
      balance_frame(out, logits, normalizer.peak, dx.classes, target);
    }
  };
  parallel_for(dx.frames * dx.batch, 4 * dx.classes, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      write_row(time_major ? i / dx.batch : i % dx.frames,
                time_major ? i % dx.batch : i / dx.frames);
    }
  });
}

void solve_all(const CtcSolution& solution, const CtcProblem& problem) {
  const Shape& shape = problem.scores.shape();
  const int64_t cost = shape[0] * (4 * shape[2] + 16 * (problem.targets.longest + 16));
  // Samples differ in length, so they are scheduled dynamically, which changes no result.
  share_jobs(shape[1], threads_for(shape[1] * cost),
             [&](JobQueue& samples, int64_t /*thread*/) HWY_ATTR {
               dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() {
                 Lattice<T> lattice(solution, problem);
                 while (const auto b = samples.take()) lattice.solve(*b);
               });
             });
}

void write_gradients(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                     const CtcProblem& problem) {
  dispatch<NativeFloats>(dx.dtype(), [&]<class T>() {
    write_gradient(CtcFrames<T>(dx), CtcGradientInputs<T>(dlosses, solution, problem));
  });
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(solve_all);
HWY_EXPORT(write_gradients);

void cpu::CtcLossKernels::loss(const CtcSolution& solution, const CtcProblem& problem) const {
  HWY_DYNAMIC_DISPATCH(solve_all)(solution, problem);
}

void cpu::CtcLossKernels::loss_backward(const Tensor& dx, const Tensor& dlosses,
                                        const CtcSolution& solution,
                                        const CtcProblem& problem) const {
  HWY_DYNAMIC_DISPATCH(write_gradients)(dx, dlosses, solution, problem);
}

}  // namespace spool::detail
#endif
