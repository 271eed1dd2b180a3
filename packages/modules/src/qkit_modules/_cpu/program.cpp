// Runs a program, and the steps of it that are short.
#include "steps.h"

namespace qkit::wide {
namespace {

void run(const Sum& step, const Pass& pass, Team& team) {
  team.each(pass.rows(), [&](int64_t row) {
    const float* x = pass.registers[step.source] + row * step.width;
    const float factor = float(step.alpha) * (step.gate < 0 ? 1 : sigmoid(pass.registers[step.gate][row]));
    float* y = pass.registers[step.target] + row * step.width;
    for (int64_t i = 0; i < step.width; ++i) y[i] += factor * x[i];
  });
}

void run(const Norm& step, const Pass& pass, Team& team) {
  team.each(pass.rows(), [&](int64_t row) {
    const int64_t at = row * step.stride + step.first;
    normalize(pass.registers[step.source] + at, step.width, step.weight, step.eps, pass.registers[step.target] + at);
  });
}

void run(const Gate& step, const Pass& pass, Team& team) {
  team.each(pass.rows(), [&](int64_t row) {
    const int64_t at = row * step.width;
    activate(step.activation, pass.registers[step.source] + 2 * at, step.width, pass.registers[step.target] + at);
  });
}

void run(const Project& step, const Pass& pass, Team& team) {
  struct Start {
    int64_t byte, column, task;
  } starts[5] = {};
  const int64_t rows = pass.rows();
  for (int64_t i = 0; i < step.count; ++i) {
    const Product& each = *step.products[i];
    starts[i + 1] = {starts[i].byte + rows * each.row_bytes, starts[i].column + each.outputs,
                     starts[i].task + ceil_div(each.outputs, each.step)};
  }
  team.each(rows * step.count, [&](int64_t task) {
    const int64_t row = task / step.count, i = task % step.count;
    const Product* each = step.products[i];
    char* prepared = pass.scratch + starts[i].byte + row * each->row_bytes;
    each->prepare(each, 0, pass.registers[step.source] + row * each->inputs, prepared, rows);
  });
  // A lone row waits for the weights. Neighbouring tasks then go to one thread, which has already begun to fetch them.
  const int64_t tasks = starts[step.count].task;
  const int64_t together = rows == 1 ? std::clamp<int64_t>(tasks / (16 * pass.threads), 1, 8) : 1;
  team.each(ceil_div(tasks, together), [&](int64_t turn) {
    for (int64_t task = turn * together, i = 0; task < std::min(tasks, (turn + 1) * together); ++task) {
      while (task >= starts[i + 1].task) ++i;
      const Product* each = step.products[i];
      each->multiply(each, 0, pass.scratch + starts[i].byte, rows, (task - starts[i].task) * each->step,
                     pass.registers[step.target] + starts[i].column, starts[step.count].column);
    }
  });
}

}  // namespace

QKIT_API void qkit_run(ParallelFor threads, const char* program, int64_t bytes, const Pass* pass) {
  Team::gather(threads, pass->threads, [&](Team& team) {
    for (int64_t at = 0; at < bytes;) {
      const Step& step = *reinterpret_cast<const Step*>(program + at);
      switch (at += step.bytes; step.kind) {
        case kSum:
          run(static_cast<const Sum&>(step), *pass, team);
          break;
        case kNorm:
          run(static_cast<const Norm&>(step), *pass, team);
          break;
        case kProject:
          run(static_cast<const Project&>(step), *pass, team);
          break;
        case kGate:
          run(static_cast<const Gate&>(step), *pass, team);
          break;
        case kAttend:
          run(static_cast<const Attend&>(step), *pass, team);
          break;
        case kExperts:
          run(static_cast<const Experts&>(step), *pass, team);
          break;
      }
    }
  });
}

}  // namespace qkit::wide
