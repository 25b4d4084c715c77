// What every writer does to the file that it replaces, to streams and to its temporary files.
#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <csignal>

#include <spool/spool.h>

#include "io/scratch.h"
#include "support/child.h"
#include "support/testing.h"

namespace spool::test {
namespace {

namespace fs = std::filesystem;
using Writer = void (*)(const std::string&);

Writer each_writer() {
  static const Tensor x = ones({300});
  const Writer writers[] = {
      [](const std::string& path) { save_npy(path, x); },
      [](const std::string& path) { save_npz(path, {{"x", x}}); },
      [](const std::string& path) { save_safetensors(path, {{"x", x}}); },
      [](const std::string& path) { save_matrix_market(path, x); },
      [](const std::string& path) { Checkpoint{{"x", x}}.save(path); },
  };
  return writers[GENERATE(0, 1, 2, 3, 4)];
}

std::string output_of(Writer write) {
  const Scratch scratch;
  write(scratch.path("out"));
  return bytes_of(scratch.path("out"));
}

constexpr const char* acl_name = "system.posix_acl_access";

/// user::rw- user:1000:rw- group::--- mask::rw- other::---, as the kernel stores it.
std::string acl_for_one_guest() {
  const std::uint32_t words[] = {2, 0x60001, ~0U, 0x60002, 1000, 0x4, ~0U, 0x60010, ~0U, 0x20, ~0U};
  return {reinterpret_cast<const char*>(words), sizeof words};
}

/// False if the file system has no such attributes.
bool set_attribute(const std::string& path, const char* name, const std::string& value) {
  if (setxattr(path.c_str(), name, value.data(), value.size(), 0) == 0) return true;
  REQUIRE(errno == ENOTSUP);
  WARN("the temporary folder does not support " << name << ", which is left untested");
  return false;
}

/// All that decides who may use the file, and a note of the user's.
std::string attributes_of(const std::string& path) {
  struct stat status{};
  REQUIRE(stat(path.c_str(), &status) == 0);
  std::string text = std::to_string(status.st_uid) + ':' + std::to_string(status.st_gid) + ' ' +
                     std::to_string(status.st_mode);
  for (const char* name : {acl_name, "user.origin"}) {
    char value[256];
    const ssize_t size = getxattr(path.c_str(), name, value, sizeof value);
    text += ' ' + std::string(value, std::max<ssize_t>(size, 0));
  }
  return text;
}

/// Makes a write past the first hundred bytes of a file call `handler`.
void interrupt_writes(void (*handler)(int)) {
  const rlimit limit{100, 100};
  setrlimit(RLIMIT_FSIZE, &limit);
  prctl(PR_SET_DUMPABLE, 0);  // SIGXFSZ would dump core.
  std::signal(SIGXFSZ, handler);
}

TEST_CASE("a file that is replaced keeps its owner, mode, ACL and extended attributes") {
  const Writer write = each_writer();
  const Scratch scratch;
  const std::string path = scratch.file("old");
  if (geteuid() == 0) REQUIRE(chown(path.c_str(), 1000, 1234) == 0);
  REQUIRE(chmod(path.c_str(), 02640) == 0);
  set_attribute(path, "user.origin", "a lab");
  SECTION("its own ACL") { set_attribute(path, acl_name, acl_for_one_guest()); }
  SECTION("and not the ACL that the folder gives new files") {
    set_attribute(scratch.path("."), "system.posix_acl_default", acl_for_one_guest());
  }
  const std::string before = attributes_of(path);
  write(path);
  CHECK(attributes_of(path) == before);
  CHECK(bytes_of(path) == output_of(write));
}

TEST_CASE("a writer who cannot give a file away leaves it with its owner") {
  if (geteuid() != 0) {
    WARN("only root can make another user's file, so this is untested");
    return;
  }
  const Writer write = each_writer();
  const std::string expected = output_of(write);
  const Scratch scratch;
  const std::string old(GENERATE(3, 9000), '?');
  const std::string path = scratch.file(old);
  REQUIRE(chmod(scratch.path(".").c_str(), 01777) == 0);
  REQUIRE(chown(path.c_str(), 1000, 1234) == 0);
  REQUIRE(chmod(path.c_str(), 0660) == 0);
  const std::string before = attributes_of(path);
  const auto write_as_colleague = [&](bool is_killed) {
    const int status = run_in_child([&] {
                         const gid_t team = 1234;
                         if (setgroups(1, &team) != 0 || setgid(2000) != 0 || setuid(2000) != 0)
                           _exit(2);
                         if (is_killed) interrupt_writes(SIG_DFL);
                         write(path);
                       }).status;
    return status;
  };
  CHECK(write_as_colleague(true) != 0);
  CHECK(bytes_of(path) == old);
  CHECK(write_as_colleague(false) == 0);
  CHECK(bytes_of(path) == expected);
  CHECK(attributes_of(path) == before);
  CHECK(scratch.count_files() == 1);
}

TEST_CASE("a hard link that was made as a snapshot keeps the old contents") {
  const Scratch scratch;
  const std::string path = scratch.file("old");
  fs::create_hard_link(path, scratch.path("snapshot"));
  each_writer()(path);
  CHECK(bytes_of(scratch.path("snapshot")) == "old");
}

TEST_CASE("a path that names an open descriptor is written where that descriptor is") {
  const Writer write = each_writer();
  const std::string expected = output_of(write);
  const Scratch scratch;
  const int flags = GENERATE(0, O_APPEND);
  const int file = open(scratch.path("log").c_str(), O_RDWR | O_CREAT | flags, 0600);
  const std::string number = std::to_string(file);
  fs::remove(scratch.path("log"));
  fs::create_symlink("/dev/fd/" + number, scratch.path("link"));
  std::string all;
  for (const std::string& path :
       {"/dev/fd/" + number, "/proc/self/fd/" + number, scratch.path("link")}) {
    REQUIRE(::write(file, "text", 4) == 4);
    write(path);
    all += "text" + expected;
  }
  CHECK(bytes_of("/dev/fd/" + number) == all);
  CHECK(scratch.count_files() == 1);

  if (flags == 0) {
    lseek(file, 0, SEEK_SET);
    write("/dev/fd/" + number);
    CHECK(bytes_of("/dev/fd/" + number) == expected);
  }
  close(file);
}

TEST_CASE("what is saved to /dev/stdout comes in turn with what is printed") {
  const Writer write = each_writer();
  const std::string expected = "before" + output_of(write) + "after";
  const Scratch scratch;
  const std::string path = scratch.path("log");
  const bool is_pipe = GENERATE(false, true);
  if (is_pipe) REQUIRE(mkfifo(path.c_str(), 0600) == 0);
  const int log = open(path.c_str(), O_RDONLY | O_CREAT | O_NONBLOCK, 0600);
  run_in_child([&] {
    dup2(open(path.c_str(), O_WRONLY), STDOUT_FILENO);
    std::fputs("before", stdout);
    write("/dev/stdout");
    std::fputs("after", stdout);
    std::fflush(stdout);
  });
  std::string printed(9000, '\0');
  printed.resize(std::max<ssize_t>(read(log, printed.data(), printed.size()), 0));
  close(log);
  CHECK(printed == expected);
}

TEST_CASE("a temporary file is as private as its target, and goes once its writer is dead") {
  const Writer write = each_writer();
  const Scratch scratch;
  const std::string path = scratch.file("old");
  REQUIRE(chmod(path.c_str(), 0600) == 0);
  const auto [writer, status] = run_in_child([&] {
    interrupt_writes([](int) { raise(SIGSTOP); });
    write(path);
  });
  REQUIRE(WIFSTOPPED(status));
  for (const auto& entry : fs::directory_iterator(scratch.path("."))) {
    CHECK(attributes_of(entry.path()) == attributes_of(path));
  }
  write(path);
  CHECK(scratch.count_files() == 2);

  kill(writer, SIGKILL);
  waitpid(writer, nullptr, 0);
  write(scratch.path("next"));
  CHECK(scratch.count_files() == 2);
  CHECK(fs::exists(path));
}

TEST_CASE("another host's temporary file goes only if it is unlocked and not new") {
  const Scratch scratch;
  const auto make = [&](const std::string& name, const std::string& bytes, int hours_ago) {
    std::string path = scratch.path(name);
    fs::rename(scratch.file(bytes), path);
    fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::hours(hours_ago));
    return path;
  };
  const std::string dead = make(".spool-0123456789abcdef-1-0.tmp", "data", 2);
  const std::string locked = make(".spool-0123456789abcdef-2-0.tmp", "data", 2);
  const std::string about_to_lock = make(".spool-0123456789abcdef-3-0.tmp", "", 0);
  const std::string users = make(".spool-notes.tmp", "data", 2);
  const int lock = open(locked.c_str(), O_WRONLY);
  REQUIRE(flock(lock, LOCK_EX) == 0);
  save_npy(scratch.path("out"), ones({1}));
  close(lock);
  CHECK(!fs::exists(dead));
  for (const std::string& path : {locked, about_to_lock, users}) CHECK(fs::exists(path));
}

TEST_CASE("a large folder is not searched on every save") {
  const Scratch scratch;
  const std::string first = scratch.file("");
  for (int i = 0; i < 1300; ++i) fs::create_hard_link(first, scratch.path(std::to_string(i)));
  const int watch = inotify_init1(IN_NONBLOCK);
  REQUIRE(inotify_add_watch(watch, scratch.path(".").c_str(), IN_ACCESS) >= 0);
  int searches = 0;
  for (int save = 0; save < 20; ++save) {
    save_npy(scratch.path("out"), ones({1}));
    char events[4096];
    searches += read(watch, events, sizeof events) > 0 ? 1 : 0;
  }
  close(watch);
  CHECK(searches == 2);
}

}  // namespace
}  // namespace spool::test
