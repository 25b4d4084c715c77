#include "picture.h"

#include <gd.h>
#include <gdfontl.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/reduce/reduce.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <memory>
#include <stdexcept>

namespace {

constexpr int white = gdTrueColor(255, 255, 255);
constexpr int black = gdTrueColor(0, 0, 0);
constexpr int margin = 16;
constexpr int line_height = 22;
constexpr int bar_height = 12;
constexpr int tick_height = 4;
/// Small grids are magnified to about this many pixels, and no bar is shorter.
constexpr int least_side = 400;

int colour_at(double share) {
  constexpr std::array<int, 3> stops[] = {
      {25, 20, 75}, {45, 85, 155}, {35, 150, 150}, {125, 200, 90}, {250, 230, 70}};
  if (std::isnan(share)) return white;
  const double place = std::clamp(share, 0.0, 1.0) * (std::size(stops) - 1);
  const std::size_t stop = std::min(static_cast<std::size_t>(place), std::size(stops) - 2);
  const auto channel = [&](int c) {
    return static_cast<int>(
        std::lround(std::lerp(stops[stop][c], stops[stop + 1][c], place - stop)));
  };
  return gdTrueColor(channel(0), channel(1), channel(2));
}

/// `anchor` is the share of the text that lies left of x.
void draw_text(gdImage* image, std::string text, int x, int y, double anchor) {
  gdFont* const font = gdFontGetLarge();
  const int left = x - static_cast<int>(anchor * font->w * static_cast<double>(text.size()));
  gdImageString(image, font, left, y, reinterpret_cast<unsigned char*>(text.data()), black);
}

/// With digits enough to tell the ticks of a bar apart.
std::string number_on(const Panel& panel, double share) {
  const double size = std::max(std::abs(panel.low), std::abs(panel.high));
  const double span = panel.high - panel.low;
  const double digits = 3 + (span > 0 ? std::max(std::floor(std::log10(size / span)), 0.0) : 0);
  char text[32];
  std::snprintf(text, sizeof text, "%.*g", static_cast<int>(std::min(digits, 9.0)),
                std::lerp(panel.low, panel.high, share));
  return text;
}

void draw_bar(gdImage* image, const Panel& panel, int left, int top, int width) {
  for (int x = 0; x < width; ++x) {
    gdImageLine(image, left + x, top, left + x, top + bar_height - 1, colour_at((x + 0.5) / width));
  }
  const int below = top + bar_height;
  for (const double share : {0.0, 0.5, 1.0}) {
    const int x = left + static_cast<int>(share * (width - 1));
    gdImageLine(image, x, below, x, below + tick_height - 1, black);
    draw_text(image, number_on(panel, share), x, below + tick_height, share);
  }
}

void draw_grid(gdImage* image, const Panel& panel, int left, int top, int zoom) {
  const std::vector<double> values = panel.grid.to_vector<double>();
  const auto columns = static_cast<int>(panel.grid.size(1));
  const double span = panel.high > panel.low ? panel.high - panel.low : 1;
  for (std::size_t cell = 0; cell < values.size(); ++cell) {
    const int x = left + static_cast<int>(cell % columns) * zoom;
    const int y = top + static_cast<int>(cell / columns) * zoom;
    gdImageFilledRectangle(image, x, y, x + zoom - 1, y + zoom - 1,
                           colour_at((values[cell] - panel.low) / span));
  }
}

}  // namespace

Panel deviation_panel(std::string title, const spool::Tensor& grid) {
  const spool::Tensor high = minimum(max(grid), mean(grid) + 4 * stddev(grid));
  return {std::move(title), grid, min(grid).item<double>(), high.item<double>()};
}

void write_picture(const std::string& path, const std::vector<Panel>& panels) {
  const auto rows = static_cast<int>(panels[0].grid.size(0));
  const auto columns = static_cast<int>(panels[0].grid.size(1));
  const int zoom = (least_side - 1) / std::max(rows, columns) + 1;
  const int panel_width = std::max(columns * zoom, least_side);
  const int bar_top = margin + line_height + rows * zoom + margin / 2;
  const int width = margin + static_cast<int>(panels.size()) * (panel_width + margin);
  const int height = bar_top + bar_height + line_height + margin / 2;

  const std::unique_ptr<gdImage, decltype(&gdImageDestroy)> image(
      gdImageCreateTrueColor(width, height), gdImageDestroy);
  if (!image) throw std::runtime_error("cannot write " + path + ": the picture is too large");
  gdImageFilledRectangle(image.get(), 0, 0, width - 1, height - 1, white);
  int left = margin;
  for (const Panel& panel : panels) {
    draw_text(image.get(), panel.title, left, margin, 0);
    draw_grid(image.get(), panel, left, margin + line_height, zoom);
    draw_bar(image.get(), panel, left, bar_top, panel_width);
    left += panel_width + margin;
  }

  int bytes = 0;
  const std::unique_ptr<void, decltype(&gdFree)> png(gdImagePngPtr(image.get(), &bytes), gdFree);
  std::ofstream file(path, std::ios::binary);
  if (!png || !file.write(static_cast<const char*>(png.get()), bytes).flush()) {
    throw std::runtime_error("cannot write " + path);
  }
}
