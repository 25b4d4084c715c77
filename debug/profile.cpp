#include <spool/debug/profile.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include <spool/core/check.h>
#include <spool/io/output/output_file.h>

namespace spool {
namespace {

std::string format_time(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s ", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.2f} ms", seconds * 1e3)
                         : fmt::format("{:.2f} us", seconds * 1e6);
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B ", bytes);
  if (bytes < 1000'000) return fmt::format("{:.1f} kB", bytes / 1e3);
  return bytes < 1000'000'000 ? fmt::format("{:.1f} MB", bytes / 1e6)
                              : fmt::format("{:.1f} GB", bytes / 1e9);
}

std::string on_one_line(std::string name) {
  std::replace_if(name.begin(), name.end(), [](unsigned char c) { return c < ' '; }, ' ');
  return name;
}

std::string quoted_for_json(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// The viewer shows a process for each device, and in it a track for each thread or stream.
int process_of(Device device) { return device.is_cpu() ? 1 : 2 + device.index(); }

class ChromeTrace {
 public:
  void add(const ProfileEvent& event) {
    add_span(event, Device::cpu(), event.thread, event.start, event.seconds);
    if (event.device.is_cuda()) {
      add_span(event, event.device, event.stream, event.device_start, event.device_seconds);
    }
    add_record(fmt::format(
        R"("ph":"C","name":"memory","pid":{},"ts":{:.3f},"args":{{"live bytes":{}}})",
        process_of(event.device), (event.start + event.seconds) * 1e6, event.live_bytes));
  }

  std::string finish() const { return "{\"traceEvents\":[" + records_ + "\n]}\n"; }

 private:
  void add_span(const ProfileEvent& event, Device device, int track, double start, double seconds) {
    const int process = process_of(device);
    if (processes_.insert(process).second) add_name("process", process, 0, to_string(device));
    if (tracks_.emplace(process, track).second) {
      add_name("thread", process, track + 1,
               fmt::format("{} {}", device.is_cpu() ? "thread" : "stream", track));
    }
    add_record(fmt::format(
        R"("ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},)"
        R"("args":{{"allocated bytes":{},"peak bytes":{}}})",
        quoted_for_json(event.name), event.is_range ? "range" : "op", process, track + 1,
        start * 1e6, seconds * 1e6, event.allocated_bytes, event.peak_bytes));
  }

  void add_name(std::string_view kind, int process, int track, const std::string& name) {
    add_record(fmt::format(R"("ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}})",
                           kind, process, track, name));
  }

  void add_record(const std::string& fields) {
    records_ += (records_.empty() ? "\n{" : ",\n{") + fields + '}';
  }

  std::string records_;
  std::set<int> processes_;
  std::set<std::pair<int, int>> tracks_;
};

}  // namespace

std::vector<ProfileRow> Profile::rows() const {
  std::map<std::pair<bool, std::string_view>, std::size_t> index_of;
  std::vector<ProfileRow> rows;
  for (const ProfileEvent& event : events) {
    const auto [entry, is_new] = index_of.try_emplace({event.is_range, event.name}, rows.size());
    if (is_new) rows.push_back({.name = event.name, .is_range = event.is_range});
    ProfileRow& row = rows[entry->second];
    ++row.calls;
    row.seconds += event.seconds;
    row.device_seconds += event.device_seconds;
    row.allocated_bytes += event.allocated_bytes;
    row.peak_bytes = std::max(row.peak_bytes, event.peak_bytes);
  }
  std::sort(rows.begin(), rows.end(), [](const ProfileRow& a, const ProfileRow& b) {
    return std::tie(a.is_range, b.device_seconds, b.seconds) <
           std::tie(b.is_range, a.device_seconds, a.seconds);
  });
  return rows;
}

std::string Profile::table() const {
  const std::vector<ProfileRow> all = rows();
  const bool has_gpu = std::any_of(events.begin(), events.end(), [](const ProfileEvent& event) {
    return event.device.is_cuda();
  });
  std::size_t width = 5;
  for (const ProfileRow& row : all) width = std::max(width, row.name.size());

  std::string text;
  const auto line = [&](const std::string& name, const std::string& calls, const std::string& host,
                        const std::string& share, const std::string& gpu,
                        const std::string& allocated, const std::string& peak) {
    text += fmt::format("{:<{}} {:>7} {:>10} {:>6}{} {:>10} {:>10}", name, width, calls, host,
                        share, has_gpu ? fmt::format(" {:>10}", gpu) : "", allocated, peak);
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  };
  for (std::size_t i = 0; i < all.size(); ++i) {
    const ProfileRow& row = all[i];
    if (i == 0 || row.is_range != all[i - 1].is_range) {
      if (i > 0) text += '\n';
      line(row.is_range ? "range" : "op", "calls", "host time", "share", "GPU time", "allocated",
           "peak");
    }
    line(on_one_line(row.name), std::to_string(row.calls), format_time(row.seconds),
         fmt::format("{:.1f}%", 100 * row.seconds / seconds), format_time(row.device_seconds),
         format_bytes(row.allocated_bytes), format_bytes(row.peak_bytes));
  }
  return text + fmt::format("{}{:.3f} ms in all\n", all.empty() ? "" : "\n", seconds * 1e3);
}

void Profile::save_chrome_trace(const std::string& path) const {
  ChromeTrace trace;
  for (const ProfileEvent& event : events) trace.add(event);
  detail::OutputFile file("save_chrome_trace", path);
  file.write(trace.finish());
  file.commit();
}

}  // namespace spool
