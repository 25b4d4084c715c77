#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>

namespace spool::test {

struct Child {
  pid_t id;
  int status;  ///< As waitpid gives it.
};

/// Runs `body` in a forked child, and waits until that has exited, died or stopped. It exits with 0
/// unless `body` throws.
inline Child run_in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  Child child{fork(), -1};
  if (child.id == 0) {
    for (const int number : {SIGSEGV, SIGABRT, SIGTERM}) std::signal(number, SIG_DFL);
    alarm(120);  // Ends a hang.
    try {
      body();
    } catch (...) {
      _exit(2);
    }
    _exit(0);
  }
  if (child.id > 0) waitpid(child.id, &child.status, WUNTRACED);
  return child;
}

}  // namespace spool::test
