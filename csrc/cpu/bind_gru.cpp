// The prefix tree of a batch of questions, and the binding of the GRU cells that run along it.
#include <unordered_map>
#include <vector>

#include "binding.h"

namespace fastvqa {
namespace {

// A question ends at its first 0. Node 0 is the empty prefix. Nodes with children are numbered first,
// level by level, so that each level's hidden product reads one block of rows.
//   edges  [B·T, 3]    parent node, index into `used`, child node; by level
//   levels [T + 1, 2]  where each level's edges and parents start; the last row holds their totals
//   last   [B]         each question's node
//   used   [B·T]       the distinct words; their number is returned
int64_t prefix_tree(Tensor words, int64_t vocabulary, Tensor edges, Tensor levels, Tensor last, Tensor used) {
  const int64_t rows = extent(words, "words", 0), length = extent(words, "words", 1);
  const int64_t* word = indices(words, "word", {rows, length}, 0, vocabulary);
  int64_t* edge = pointer<int64_t>(edges, "edges", {rows * length, 3});
  int64_t* level = pointer<int64_t>(levels, "levels", {length + 1, 2});
  int64_t* node = pointer<int64_t>(last, "last", {rows});
  int64_t* distinct = pointer<int64_t>(used, "used", {rows * length});

  std::unordered_map<int64_t, int64_t> children, slots;
  std::vector<int64_t> number(rows * length + 1, -1);  // from the order of creation to the final numbering
  std::vector<bool> ended(rows);
  std::fill(node, node + rows, 0);
  int64_t count = 0, numbered = 0;
  number[0] = numbered++;
  for (int64_t t = 0; t < length; ++t) {
    level[2 * t] = count;
    level[2 * t + 1] = t ? numbered : 0;
    children.clear();
    for (int64_t b = 0; b < rows; ++b) {
      const int64_t w = word[b * length + t];
      if ((ended[b] = ended[b] || w == 0)) continue;
      const auto [slot, new_word] = slots.try_emplace(w, slots.size());
      if (new_word) distinct[slot->second] = w;
      const auto [child, new_child] = children.try_emplace(node[b] * rows * length + slot->second, count + 1);
      if (new_child) {
        if (number[node[b]] < 0) number[node[b]] = numbered++;
        edge[3 * count] = number[node[b]];
        edge[3 * count++ + 1] = slot->second;
      }
      node[b] = child->second;
    }
  }
  level[2 * length] = count;
  level[2 * length + 1] = numbered;
  for (int64_t e = 0; e < count; ++e) {
    if (number[e + 1] < 0) number[e + 1] = numbered++;
    edge[3 * e + 2] = number[e + 1];
  }
  for (int64_t b = 0; b < rows; ++b) node[b] = number[node[b]];
  return slots.size();
}

GruCells checked_cells(const Tensor& edges, const Tensor& from_word, const Tensor& from_state, const Tensor& state,
                       const Optional& d_from_word, const Optional& d_from_state, const Optional& d_state) {
  const int64_t count = extent(edges, "edges", 0), words = extent(from_word, "from_word", 0);
  const int64_t parents = extent(from_state, "from_state", 0);
  const int64_t nodes = extent(state, "state", 0), hidden = extent(state, "state", 1);
  STD_TORCH_CHECK(bool(d_state) == bool(d_from_word) && bool(d_state) == bool(d_from_state),
                  "the gradients come together");
  const int64_t* edge = indices(edges, "edge", {count, 3}, 0, std::max(nodes, words));
  for (int64_t e = 0; e < count; ++e)
    STD_TORCH_CHECK(edge[3 * e] < std::min(parents, nodes) && edge[3 * e + 1] < words && edge[3 * e + 2] < nodes,
                    "an edge is out of range");
  return {edge,
          count,
          hidden,
          pointer<float>(from_word, "from_word", {words, 3 * hidden}),
          pointer<float>(from_state, "from_state", {parents, 3 * hidden}),
          pointer<float>(state, "state", {nodes, hidden}),
          pointer<float>(d_from_word, "d_from_word", {words, 3 * hidden}),
          pointer<float>(d_from_state, "d_from_state", {parents, 3 * hidden}),
          pointer<float>(d_state, "d_state", {nodes, hidden})};
}

void gru_cells(Tensor edges, Tensor from_word, Tensor from_state, Tensor state, Optional d_from_word,
               Optional d_from_state, Optional d_state) {
  const GruCells a = checked_cells(edges, from_word, from_state, state, d_from_word, d_from_state, d_state);
  run(kernels().gru_cells, a, a.hidden, 3 * a.count);
}

// `levels` is as `prefix_tree` writes it.
void gru_levels(Tensor levels, Tensor weight, Tensor bias, Tensor edges, Tensor from_word, Tensor from_state,
                Tensor state, Optional d_from_word, Optional d_from_state, Optional d_state) {
  const GruCells a = checked_cells(edges, from_word, from_state, state, d_from_word, d_from_state, d_state);
  const int64_t count = extent(levels, "levels", 0), parents = std::min(from_state.size(0), state.size(0));
  const int64_t* starts = pointer<int64_t>(levels, "levels", {count, 2});
  for (int64_t i = 0; i < 2 * count; ++i)
    STD_TORCH_CHECK(starts[i] >= 0 && starts[i] <= (i % 2 ? parents : a.count), "a level is out of range");
  kernels().gru_levels(a, {starts, count - 1, pointer<float>(weight, "weight", {3 * a.hidden, a.hidden}),
                           pointer<float>(bias, "bias", {3 * a.hidden}), const_cast<float*>(a.from_state)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "prefix_tree(Tensor words, int vocabulary, Tensor(a!) edges, Tensor(b!) levels, Tensor(c!) last, "
      "Tensor(d!) used) -> int");
  m.def(
      "gru_cells(Tensor edges, Tensor from_word, Tensor from_state, Tensor(a!) state, Tensor(b!)? d_from_word, "
      "Tensor(c!)? d_from_state, Tensor(d!)? d_state) -> ()");
  m.def(
      "gru_levels(Tensor levels, Tensor weight, Tensor bias, Tensor edges, Tensor from_word, Tensor(a!) from_state, "
      "Tensor(b!) state, Tensor(c!)? d_from_word, Tensor(d!)? d_from_state, Tensor(e!)? d_state) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("prefix_tree", TORCH_BOX(&prefix_tree));
  m.impl("gru_cells", TORCH_BOX(&gru_cells));
  m.impl("gru_levels", TORCH_BOX(&gru_levels));
}

}  // namespace fastvqa
