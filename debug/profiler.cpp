#include <spool/debug/profiler.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include <spool/core/backend.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>

namespace spool {

using namespace detail;

namespace {

using Clock = std::chrono::steady_clock;

/// An op or a range, while it runs and until the profile stops.
struct Span {
  ProfileEvent event;
  std::uint64_t session = 0;
  Clock::time_point began;
  std::int64_t held_bytes = 0;
  std::optional<Stream> stream;
  std::optional<Event> device_began;
  std::optional<Event> device_ended;
  /// An exception caught in a noexcept callback, which stop() rethrows.
  std::exception_ptr failure;
  Span* outer = nullptr;
};

/// The calling thread owns its open spans.
constinit thread_local Span* innermost = nullptr;

double seconds_between(Clock::time_point earlier, Clock::time_point later) {
  return std::chrono::duration<double>(later - earlier).count();
}

/// The spans that have ended since a profile began.
struct Session {
  std::uint64_t id;
  Clock::time_point began = Clock::now();
  std::vector<std::thread::id> threads = {std::this_thread::get_id()};
  std::deque<Span> spans = {};

  void add(Span span) {
    const auto thread = std::find(threads.begin(), threads.end(), std::this_thread::get_id());
    span.event.thread = static_cast<int>(thread - threads.begin());
    if (thread == threads.end()) threads.push_back(std::this_thread::get_id());
    span.event.start = seconds_between(began, span.began);
    spans.push_back(std::move(span));
  }
};

class Recorder final : public Tracer {
 public:
  void start() {
    const std::lock_guard lock(mutex_);
    if (session_) fail<Error>("Profiler: another profiler is running; stop that one first");
    session_ = std::make_unique<Session>(latest_session_ + 1);
    ++latest_session_;  // Only now, so that no span of this session begins before it does.
    set_tracer(this);
  }

  std::unique_ptr<Session> stop() {
    const std::lock_guard lock(mutex_);
    set_tracer(nullptr);
    return std::move(session_);
  }

  void open(std::string name, bool is_range) {
    auto* span = new Span;
    span->event.name = std::move(name);
    span->event.is_range = is_range;
    span->session = latest_session_;
    span->outer = std::exchange(innermost, span);
    span->began = Clock::now();
  }

  void enter(std::string_view op, Phase phase) override {
    for (Span* span = innermost; span != nullptr; span = span->outer) span->event.is_range = true;
    open(std::string(op) + (phase == Phase::backward ? " backward" : ""), false);
  }

  void leave() noexcept override {
    const std::unique_ptr<Span> span(std::exchange(innermost, innermost->outer));
    span->event.seconds = seconds_between(span->began, Clock::now());
    try {
      if (span->stream) span->device_ended.emplace(*span->stream);
      span->event.live_bytes = memory_stats(span->event.device).live_bytes;
    } catch (...) {
      span->failure = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    if (session_ && session_->id == span->session) session_->add(std::move(*span));
  }

  void count_memory(std::int64_t bytes) noexcept override {
    for (Span* span = innermost; span != nullptr; span = span->outer) {
      span->held_bytes += bytes;
      span->event.allocated_bytes += std::max<std::int64_t>(bytes, 0);
      span->event.peak_bytes = std::max(span->event.peak_bytes, span->held_bytes);
    }
  }

  void use_gpu(Device device) noexcept override {
    // Creating an Event calls use_gpu again, so every span gets its stream before any is created.
    begin_on(innermost, Stream::current(device));
  }

 private:
  /// Outer spans begin first.
  static void begin_on(Span* span, Stream stream) noexcept {
    if (span == nullptr || span->stream) return;
    span->stream = stream;
    span->event.device = stream.device();
    span->event.stream = stream.id();
    begin_on(span->outer, stream);
    try {
      span->device_began.emplace(stream);
    } catch (...) {
      span->failure = std::current_exception();
    }
  }

  std::mutex mutex_;
  std::unique_ptr<Session> session_;
  std::atomic<std::uint64_t> latest_session_ = 0;
};

/// An event whose host time is known, for converting GPU times to the profile's clock.
struct ClockReference {
  ClockReference(Device device, Clock::time_point origin) : event(idle_stream(device)) {
    event.synchronize();
    seconds = seconds_between(origin, Clock::now());
  }
  static Stream idle_stream(Device device) {
    synchronize(device);
    return Stream(device);
  }

  Event event;
  double seconds;
};

Profile profile_of(Session& session) {
  std::map<int, ClockReference> references;
  for (const Span& span : session.spans) {
    if (span.failure) std::rethrow_exception(span.failure);
    const Device device = span.event.device;
    if (span.stream) references.try_emplace(device.index(), device, session.began);
  }
  Profile profile{.seconds = seconds_between(session.began, Clock::now()), .events = {}};
  for (Span& span : session.spans) {
    if (span.stream) {
      const ClockReference& reference = references.at(span.event.device.index());
      span.event.device_start =
          reference.seconds - reference.event.seconds_since(*span.device_began);
      span.event.device_seconds = span.device_ended->seconds_since(*span.device_began);
    }
    profile.events.push_back(std::move(span.event));
  }
  std::sort(profile.events.begin(), profile.events.end(),
            [](const ProfileEvent& a, const ProfileEvent& b) { return a.start < b.start; });
  return profile;
}

}  // namespace

Profiler::Profiler() { immortal<Recorder>().start(); }

Profiler::~Profiler() {
  if (is_running_) immortal<Recorder>().stop();
}

Profile Profiler::stop() {
  if (!std::exchange(is_running_, false)) fail<Error>("Profiler::stop: it has already stopped");
  return profile_of(*immortal<Recorder>().stop());
}

ProfileRange::ProfileRange(std::string_view name) : is_open_(tracer() != nullptr) {
  if (is_open_) immortal<Recorder>().open(std::string(name), true);
}

ProfileRange::~ProfileRange() {
  if (is_open_) immortal<Recorder>().leave();
}

}  // namespace spool
