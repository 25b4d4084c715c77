// Derivatives of any order of CTC's posteriors, in steps that the CPU and a GPU block both take.
//
// Scores that move to x + e_1 v_1 + ... + e_k v_k weigh each path by exp(e_1 S_1 + ... + e_k S_k),
// where S_d is the sum of v_d along it. With e_d^2 = 0, a number has one coefficient for each
// subset of the directions, and the derivative is the coefficient of the whole set. The forward
// sweep finds each state's moments of the S_d, and the backward sweep sends the posterior back
// along the same transitions. Only the transitions' shares need probabilities with a wide range.
//
// As in cpu/loss.cpp, position i pairs blank i with label i.
//
// This is the body of a namespace, since vector code is compiled once for each instruction set.
// `Lanes` says how to work on one or more positions at a time:
//
//   Number, Probability     A value for each lane; the second cannot underflow.
//   load, store, gather     For Numbers. `read` and `write` are for Probabilities.
//   from_log, sum, product, share, select, choose

/// Start every position, advance each frame in turn, finish once, retreat each frame in turn from
/// the last, and collect. A step sees what the steps for the frame before have written.
template <class Lanes, class T>
struct MomentSweep {
  using Number = typename Lanes::Number;
  using Probability = typename Lanes::Probability;
  using Layout = CtcMomentLayout;

  CtcMomentArrays<T> arrays;
  std::int64_t sample;
  CtcTarget target;
  T* memory;            ///< Layout::size() elements.
  std::int32_t* slots;  ///< Layout::pitch elements.

  /// For each i in [-1, pitch - 1), one at a time.
  SPOOL_HOST_DEVICE void start(std::int64_t i) const {
    const bool has_label = i >= 0 && i < target.length;
    slots[i + 1] = has_label ? target.slots[i] : 0;
    skips()[i] = has_label && target.can_skip_to(2 * i + 1) ? 1 : 0;
    for (int side = 0; side < 2; ++side) {
      for (std::int64_t t = -1; t <= 0; ++t) {
        mantissas(t, side)[i] = 1;
        exponents(t, side)[i] = t < 0 && side == blank && i == 0 ? 0 : T(-HUGE_VAL);
        for (int set = 0; set < sets(); ++set) flow(t, side, set)[i] = 0;
      }
      for (int set = 0; set < sets(); ++set) moments(-1, side, set)[i] = set == 0 ? 1 : 0;
    }
  }

  /// Clears what the steps read just beyond `end`, the first position that they do not take.
  SPOOL_HOST_DEVICE void pad(std::int64_t t, std::int64_t end) const {
    for (int set = 0; set < sets(); ++set) moments(t, label, set)[-1] = 0;
    shares(t, enter_blank)[end] = shares(t, skip_blank)[end] = 0;
  }

  SPOOL_HOST_DEVICE void advance(std::int64_t t, std::int64_t i) const {
    const Probability at_blank = forward(t - 1, blank, i);
    const Probability at_label = forward(t - 1, label, i);
    const Probability before = forward(t - 1, label, i - 1);
    const Number can_skip = Lanes::load(skips() + i);
    const Probability to_blank = Lanes::sum(at_blank, before);
    const Probability to_label = Lanes::sum(at_label, Lanes::select(can_skip, to_blank, at_blank));
    const T* const scores = arrays.row(arrays.scores, t, sample);
    Lanes::write(Lanes::product(to_blank, Lanes::from_log(Number(scores[0]))),
                 mantissas(t, blank) + i, exponents(t, blank) + i);
    Lanes::write(Lanes::product(to_label, Lanes::from_log(Lanes::gather(scores, slots + 1 + i))),
                 mantissas(t, label) + i, exponents(t, label) + i);

    const Number share[] = {Lanes::share(at_blank, to_blank), Lanes::share(before, to_blank),
                            Lanes::share(at_label, to_label), Lanes::share(at_blank, to_label),
                            Lanes::choose(can_skip > 0, Lanes::share(before, to_label), Number(0))};
    for (int move = 0; move < Layout::moves; ++move) Lanes::store(share[move], shares(t, move) + i);
    for (int set = 0; set < sets(); ++set) {
      const Number of_blank = Lanes::load(moments(t - 1, blank, set) + i);
      const Number of_label = Lanes::load(moments(t - 1, label, set) + i);
      const Number of_before = Lanes::load(moments(t - 1, label, set) + i - 1);
      Lanes::store(share[stay_blank] * of_blank + share[enter_blank] * of_before,
                   moments(t, blank, set) + i);
      Lanes::store(share[stay_label] * of_label + share[leave_blank] * of_blank +
                       share[skip_blank] * of_before,
                   moments(t, label, set) + i);
    }
    emit(t, i, moments(t, blank, 0) + i, moments(t, label, 0) + i);
  }

  /// Starts the backward sweep from the last two states, divided by the total of all paths. The
  /// reciprocal of that overwrites the moments before the first frame.
  SPOOL_HOST_DEVICE void finish() const {
    const std::int64_t t = target.frames - 1;
    const std::int64_t last[] = {target.length, target.length - 1};
    const T top = std::fmax(exponents(t, blank)[last[blank]], exponents(t, label)[last[label]]);
    T weight[2];
    for (int side = 0; side < 2; ++side) {
      weight[side] =
          mantissas(t, side)[last[side]] * std::exp2(exponents(t, side)[last[side]] - top);
    }
    const auto total = [&](int set) {
      return weight[blank] * moments(t, blank, set)[last[blank]] +
             weight[label] * moments(t, label, set)[last[label]];
    };
    const auto reciprocal = [&](int set) -> T& { return *moments(-1, blank, set); };
    for (int set = 0; set < sets(); ++set) {
      T rest = set == 0 ? 1 : 0;
      for (int part = set; part > 0; part = (part - 1) & set)
        rest -= total(part) * reciprocal(set ^ part);
      reciprocal(set) = rest / total(0);
      for (int side = 0; side < 2; ++side)
        flow(t, side, set)[last[side]] = weight[side] * reciprocal(set);
    }
  }

  /// Leaves the derivative of each state's posterior in place of its first moment.
  SPOOL_HOST_DEVICE void retreat(std::int64_t t, std::int64_t i) const {
    if (t + 1 < target.frames) pull_back(t, i);
    for (int side = 0; side < 2; ++side) {
      Number derivative(0);
      for (int set = 0; set < sets(); ++set) {
        derivative = derivative + Lanes::load(flow(t, side, set) + i) *
                                      Lanes::load(moments(t, side, sets() - 1 - set) + i);
      }
      Lanes::store(derivative, moments(t, side, 0) + i);
    }
    emit(t, i, flow(t, blank, 0) + i, flow(t, label, 0) + i);
  }

  /// The derivative of each state's posterior, by position, once the frame has retreated.
  SPOOL_HOST_DEVICE const T* of_blanks(std::int64_t t) const { return moments(t, blank, 0); }
  SPOOL_HOST_DEVICE const T* of_labels(std::int64_t t) const { return moments(t, label, 0); }

  enum Side : std::uint8_t { blank, label };
  /// How a path comes to a blank, and then how it comes to a label.
  enum Move : std::uint8_t { stay_blank, enter_blank, stay_label, leave_blank, skip_blank };

  /// What frame t gets back from a state of the next, along one move.
  SPOOL_HOST_DEVICE Number via(std::int64_t t, int move, int side, std::int64_t to, int set) const {
    return Lanes::load(shares(t + 1, move) + to) * Lanes::load(flow(t + 1, side, set) + to);
  }

  SPOOL_HOST_DEVICE void pull_back(std::int64_t t, std::int64_t i) const {
    // A posterior that is about to be subnormal, and so slow, is dropped with its derivatives.
    const Number least(sizeof(T) == 4 ? 1e-30 : 1e-290);
    Number posterior[] = {Number(0), Number(0)};
    for (int set = 0; set < sets(); ++set) {
      const Number sums[] = {via(t, stay_blank, blank, i, set) + via(t, leave_blank, label, i, set),
                             via(t, stay_label, label, i, set) +
                                 via(t, enter_blank, blank, i + 1, set) +
                                 via(t, skip_blank, label, i + 1, set)};
      for (int side = 0; side < 2; ++side) {
        if (set == 0) posterior[side] = sums[side];
        Lanes::store(Lanes::choose(posterior[side] < least, Number(0), sums[side]),
                     flow(t, side, set) + i);
      }
    }
  }

  /// Multiplies two numbers, given by their first coefficients, by exp(e v) for each direction.
  SPOOL_HOST_DEVICE void emit(std::int64_t t, std::int64_t i, T* of_blank, T* of_label) const {
    const std::int64_t pitch = arrays.layout.pitch;
    for (int d = 0; d < arrays.layout.order; ++d) {
      const T* const row = arrays.row(arrays.direction(d), t, sample);
      const Number v[] = {Number(row[0]), Lanes::gather(row, slots + 1 + i)};
      const int bit = 1 << d;
      for (int set = bit; set < sets(); set = (set + 1) | bit) {
        for (int side = 0; side < 2; ++side) {
          T* const first = side == blank ? of_blank : of_label;
          Lanes::store(
              Lanes::load(first + set * pitch) + v[side] * Lanes::load(first + (set ^ bit) * pitch),
              first + set * pitch);
        }
      }
    }
  }

  SPOOL_HOST_DEVICE Probability forward(std::int64_t t, int side, std::int64_t i) const {
    return Lanes::read(mantissas(t, side) + i, exponents(t, side) + i);
  }

  // Rows of `memory`, which have an element -1. Those for frames t and t + 2 may be the same.

  SPOOL_HOST_DEVICE int sets() const { return arrays.layout.sets(); }
  SPOOL_HOST_DEVICE T* row(std::int64_t index) const {
    return memory + index * arrays.layout.pitch + 1;
  }
  SPOOL_HOST_DEVICE T* skips() const { return row(0); }
  SPOOL_HOST_DEVICE T* mantissas(std::int64_t t, int side) const {
    return row(1 + (t & 1) * 2 + side);
  }
  SPOOL_HOST_DEVICE T* exponents(std::int64_t t, int side) const {
    return row(5 + (t & 1) * 2 + side);
  }
  /// The posterior, over the moments that the forward sweep found.
  SPOOL_HOST_DEVICE T* flow(std::int64_t t, int side, int set) const {
    return row(9 + ((t & 1) * 2 + side) * sets() + set);
  }
  SPOOL_HOST_DEVICE T* shares(std::int64_t t, int move) const {
    return row(arrays.layout.rows_before(t) + move);
  }
  SPOOL_HOST_DEVICE T* moments(std::int64_t t, int side, int set) const {
    return shares(t, Layout::moves + side * sets() + set);
  }
};
