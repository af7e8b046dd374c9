#include "ops/indexed/indexed.hpp"

#include <new>

#include "ops/indexed/schedule.hpp"
#include "runtime/work.hpp"

namespace xplinear {
namespace {

class ForwardPlan {
 public:
  explicit ForwardPlan(const IndexedProduct& call)
      : call_(call),
        all_(call.all),
        x_bytes_(buffer_stride(all_.n, all_.x.type)),
        y_bytes_(all_.m * size_of(all_.y.type)) {}

  // A group is cut so that its buffer stays in a cache, but not so short that staging the weights
  // again would tell.
  std::vector<Group> cut(const std::vector<Group>& used) const {
    const Index row = x_bytes_ + y_bytes_;
    const Index most = larger((512 << 10) / row, clamped((64 << 20) / row, 1, 528));
    std::vector<Group> groups;
    groups.reserve(used.size());
    for (const Group& whole : used) {
      const Index step = even_block(whole.count, most, 1);
      for (Index first = 0; first < whole.count; first += step)
        groups.push_back({whole.expert, whole.rows + first, smaller(step, whole.count - first)});
    }
    return groups;
  }

  double work(const Group& group) const { return product_work(group.count, all_.n, all_.m); }
  Index bytes(const Group& group) const { return group.count * (x_bytes_ + y_bytes_); }

  Status perform(const Group& group, char* buffer, const Control& control) const {
    Product product = all_;
    call_.aim(call_.context, group.expert, product);
    product.rows = group.count;
    const bool adjoin = group.rows[group.count - 1] - group.rows[0] == group.count - 1;
    char* y = adjoin ? all_.y.data + group.rows[0] * y_bytes_ : buffer + group.count * x_bytes_;
    product.y.data = y;
    Status status = collect(all_.x, all_.n, group, buffer, control, product.x);
    if (status == Status::done) status = call_.kernels->multiply(product, control).status;
    if (status != Status::done || adjoin) return status;
    return copy_rows(group.count, y_bytes_, control, [&](Index i) {
      std::memcpy(all_.y.data + group.rows[i] * y_bytes_, y + i * y_bytes_, y_bytes_);
    });
  }

 private:
  const IndexedProduct& call_;
  const Product& all_;
  const Index x_bytes_, y_bytes_;  // of a row
};

class GradientPlan {
 public:
  explicit GradientPlan(const IndexedGradient& call)
      : call_(call),
        left_bytes_(buffer_stride(call.left_columns, call.left.type)),
        right_bytes_(buffer_stride(call.right_columns, call.right.type)),
        outputs_(call.dz_is_left ? call.left_columns : call.right_columns) {}

  // An expert that no row chose gets zeros, and so a group too.
  std::vector<Group> cut(const std::vector<Group>& used) const {
    std::vector<Group> groups(call_.choices.experts);
    for (Index expert = 0; expert < call_.choices.experts; ++expert) groups[expert].expert = expert;
    for (const Group& whole : used) groups[whole.expert] = whole;
    return groups;
  }

  double work(const Group& group) const {
    return call_.y.data ? product_work(call_.left_columns, group.count, call_.right_columns)
                        : product_work(1, group.count, outputs_);
  }
  Index bytes(const Group& group) const { return group.count * (left_bytes_ + right_bytes_); }

  Status perform(const Group& group, char* buffer, const Control& control) const {
    Operand left, right;
    Status status = Status::done;
    if (group.count && (call_.y.data || call_.dz_is_left))
      status = collect(call_.left, call_.left_columns, group, buffer, control, left);
    if (group.count && (call_.y.data || !call_.dz_is_left) && status == Status::done)
      status = collect(call_.right, call_.right_columns, group, buffer + group.count * left_bytes_,
                       control, right);
    if (call_.y.data && status == Status::done)
      status = sum(group, left, call_.left_columns, right, call_.right_columns, call_.y, control);
    if (call_.sums.data && status == Status::done) {
      static constexpr float kOne = 1;
      const Operand ones =
          as_matrix(reinterpret_cast<const char*>(&kOne), Type::f32, group.count, 0, 0);
      status = sum(group, ones, 1, call_.dz_is_left ? left : right, outputs_, call_.sums, control);
    }
    return status;
  }

 private:
  // The expert's (height, width) matrix in `to` becomes aᵀ b.
  Status sum(const Group& group, const Operand& a, Index height, const Operand& b, Index width,
             const Output& to, const Control& control) const {
    const Index bytes = height * width * size_of(to.type);
    char* y = to.data + group.expert * bytes;
    if (group.count == 0 || bytes == 0) return std::memset(y, 0, bytes), Status::done;
    Product product;
    product.batches = 1, product.rows = height, product.n = group.count, product.m = width;
    product.x = transposed(a, height), product.w = transposed(b, width);
    product.b = as_matrix(nullptr, Type::f32, 1, 0, 0);
    product.y = {y, to.type};
    product.activation = call_.identity, product.packed = nullptr, product.pairs = false;
    return call_.kernels->multiply(product, control).status;
  }

  const IndexedGradient& call_;
  const Index left_bytes_, right_bytes_, outputs_;
};

template <class Plan>
Outcome run_by_expert(const Plan& plan, const Choices& choices, Index rows,
                      const Control& control) {
  constexpr const char* kName = "indexed";
  try {
    Groups sorted;
    if (!sorted.sort(choices, rows)) return {Status::out_of_range, kName};
    std::vector<Group> groups = plan.cut(sorted.used());
    return {Schedule<Plan>(plan, groups, control).run(), kName};
  } catch (const std::bad_alloc&) {
    return {Status::out_of_memory, kName};
  }
}

}  // namespace

Outcome multiply_indexed(const IndexedProduct& call, const Control& control) {
  return run_by_expert(ForwardPlan(call), call.choices, call.all.rows, control);
}

Outcome sum_indexed(const IndexedGradient& call, const Control& control) {
  return run_by_expert(GradientPlan(call), call.choices, call.rows, control);
}

}  // namespace xplinear
