#include <spool/core/op_scope.h>

#include <utility>

namespace spool::detail {
namespace {

constinit thread_local bool is_inside_op = false;
constinit thread_local const Inspector* thread_inspector = nullptr;

void count_change(const void* before, const void* after) {
  observer_count += int{after != nullptr} - int{before != nullptr};
}

}  // namespace

constinit std::atomic<int> observer_count = 0;
constinit std::atomic<Tracer*> installed_tracer = nullptr;

const Inspector* inspector() { return thread_inspector; }

void set_tracer(Tracer* tracer) { count_change(installed_tracer.exchange(tracer), tracer); }

const Inspector* set_inspector(const Inspector* inspector) {
  count_change(thread_inspector, inspector);
  return std::exchange(thread_inspector, inspector);
}

void report_escape(const Tensor& x) {
  if (x.requires_grad() && !is_inside_op && thread_inspector != nullptr) {
    thread_inspector->notice_escape();
  }
}

void report_shape_from(const Tensor& values) {
  if (thread_inspector != nullptr) thread_inspector->notice_shape_from(values);
}

void OpScope::open(const char* op, Role role, Phase phase) {
  if (is_inside_op) {
    is_active_ = thread_inspector != nullptr && thread_inspector->follows_inner_ops();
    return;
  }
  if (thread_inspector != nullptr) thread_inspector->notice_start(op);
  if (role != Role::views) tracer_ = tracer();
  if (tracer_ != nullptr) tracer_->enter(op, phase);
  is_active_ = is_outermost_ = is_inside_op = true;
}

void OpScope::close() const noexcept {
  if (!is_outermost_) return;
  is_inside_op = false;
  if (tracer_ != nullptr) tracer_->leave();
}

ExposedOps::ExposedOps() : was_inside_op_(std::exchange(is_inside_op, false)) {}

ExposedOps::~ExposedOps() { is_inside_op = was_inside_op_; }

}  // namespace spool::detail
