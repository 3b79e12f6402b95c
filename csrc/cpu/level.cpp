// One build of every row kernel. setup.py compiles this file once per instruction set, named by LEVEL.
#include "adamax.h"
#include "bias_head.h"
#include "chi2.h"
#include "frozen.h"
#include "gru.h"
#include "head_loss.h"
#include "layer.h"
#include "projection.h"
#include "scoring.h"
#include "self_attention.h"
#include "sparse.h"
#include "tile_kernels.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace fastvqa::levels {

extern const Kernels LEVEL = {
    NAME(LEVEL), kPanel, head_loss, margin_logits, unit_rows,
    layer_forward, layer_backward, add_parts, softmax_sum, softmax_gradient,
    chi2_rows, attend, attend_backward, project_and_attend, sparse_product, dropout,
    bias_head, bias_head_backward, gru_cells, gru_levels, adamax,
    block_dots, update_blocks, scale_blocks,
    sum_tiles, tile_gradients,
    pack_weight, frozen_linear, self_attention,
    mixed_log_softmax, softmax_statistics, row_max};

}  // namespace fastvqa::levels
