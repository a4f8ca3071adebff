#include "scheduler/recompute/greedy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_ROOTS = 64, /* that one move recomputes, or has yet to decide on */
    MOST_ROUNDS = 4, /* of saving again and dropping anew, once no tensor can be dropped */
    MOST_UNDOINGS = 24,
};

typedef struct {
    const dt_recompute_model *model;
    dt_sketch *sketch; /* of `choice`, between moves */
    dt_recompute_moves *moves;
    bool *choice, *trial;
    bool *is_refused;      /* by root: dropping it raised the peak elsewhere, or freed nothing */
    double *gain;          /* by root: the bytes that dropping it frees */
    uint32_t *forward_end; /* by holder: its last reader in the forward */
    uint32_t *first_use;   /* by holder: the position from which the backward needs it */
    double prices[DT_LINK_COUNT];
    int64_t peak_bytes, busy_ns[DT_LINK_COUNT]; /* of `choice`, also while a trial is sketched */
    uint64_t collectives;
    dt_arena arena;
} greedy;

/* Roots to recompute together. The first is that of a saved tensor. */
typedef struct {
    uint32_t roots[MOST_ROOTS];
    uint32_t count;
    double price_per_byte;
} drop;

static void set_prices(int overlap, const int64_t *busy_ns, double *prices)
{
    int64_t most_ns = 1;
    for (int k = 0; k < DT_LINK_COUNT; k++)
        most_ns = dt_max(most_ns, busy_ns[k]);
    for (int k = 0; k < DT_LINK_COUNT; k++) {
        prices[k] = 1;
        for (int power = 0; power < overlap; power++)
            prices[k] *= (double)busy_ns[k] / (double)most_ns;
        prices[k] = fmax(prices[k], 0.01);
    }
}

static double price_of_change(const double *prices, const int64_t *before_ns,
                              const int64_t *after_ns)
{
    double price = 0;
    for (int k = 0; k < DT_LINK_COUNT; k++)
        price += prices[k] * (double)(after_ns[k] - before_ns[k]);
    return price;
}

/* Makes the trial, which has just been sketched, the choice. */
static void accept_trial(greedy *g)
{
    dt_recompute_moves *moves = g->moves;
    dt_recompute_move move = {(uint32_t)moves->flipped.count, 0, g->sketch->peak_bytes,
                              price_of_change(g->prices, g->busy_ns, g->sketch->busy_ns)};
    for (uint32_t i = 0; i < g->model->forward_count; i++)
        if (g->trial[i] != g->choice[i]) {
            g->arena.failed |= !DT_APPEND(moves->flipped, i);
            g->choice[i] = g->trial[i];
            move.count++;
        }
    g->arena.failed |= !DT_APPEND(moves->moves, move);
    g->peak_bytes = g->sketch->peak_bytes;
    g->collectives = g->sketch->collectives;
    memcpy(g->busy_ns, g->sketch->busy_ns, sizeof g->busy_ns);
    set_prices(moves->overlap, g->busy_ns, g->prices);
}

static bool keeps_rules(const dt_sketch *sketch, uint64_t collectives)
{
    return !sketch->model->rules.keeps_collectives || sketch->collectives == collectives;
}

/* Sketches the choice with these roots flipped. Returns whether that is allowed. */
static bool try_flipping(greedy *g, const uint32_t *roots, uint32_t count, bool to)
{
    memcpy(g->trial, g->choice, g->model->forward_count * sizeof(bool));
    for (uint32_t k = 0; k < count; k++)
        g->trial[roots[k]] = to;
    dt_sketch_choice(g->sketch, g->trial);
    return g->sketch->peak_bytes <= g->peak_bytes && keeps_rules(g->sketch, g->collectives);
}

static void find_gains(greedy *g)
{
    const dt_recompute_model *model = g->model;
    const dt_sketch *sketch = g->sketch;
    uint32_t count = model->forward_count;
    uint32_t peak = sketch->peak_position;
    memset(g->first_use, 0xff, count * sizeof(uint32_t));
    memset(g->gain, 0, count * sizeof(double));
    for (uint32_t i = count; i-- > 0;) {
        const dt_recompute_node *it = &model->nodes[i];
        uint32_t user = sketch->first_user[i];
        if (user != DT_NONE && sketch->position[user] < g->first_use[it->holder])
            g->first_use[it->holder] = sketch->position[user];
        if (!it->bytes || it->is_lasting || !dt_sketch_saves(sketch, i))
            continue;
        bool is_idle = g->forward_end[i] < peak && peak < g->first_use[i];
        g->gain[it->root] +=
            (double)it->bytes * (double)(dt_recompute_others_in_flight(model) + is_idle);
    }
}

/* The bytes that it adds to have a holder's tensor for a copy that runs after the peak. */
static double loss_of_keeping(const greedy *g, uint32_t holder)
{
    const dt_sketch *sketch = g->sketch;
    uint32_t peak = sketch->peak_position;
    uint32_t copy = g->model->forward_count + holder;
    double bytes = (double)g->model->nodes[holder].bytes;
    if (sketch->position[copy] != DT_NONE)
        return sketch->end[copy] < peak ? bytes : 0;
    bool is_live = sketch->end[holder] != DT_NONE && sketch->end[holder] >= peak;
    return bytes * (double)(!is_live + (dt_sketch_saves(sketch, holder)
                                            ? 0
                                            : dt_recompute_others_in_flight(g->model)));
}

/* The tensors that a drop would have to keep. */
typedef struct {
    uint32_t holders[MOST_ROOTS];
    uint32_t count;
    double loss_bytes;
} operands;

/* Replaces a root's tensors by its inputs. Returns false if they are too many. */
static bool recompute_operand(const greedy *g, uint32_t root, operands *kept)
{
    const dt_recompute_node *nodes = g->model->nodes;
    for (uint32_t k = kept->count; k-- > 0;)
        if (nodes[kept->holders[k]].root == root) {
            kept->loss_bytes -= loss_of_keeping(g, kept->holders[k]);
            kept->holders[k] = kept->holders[--kept->count];
        }
    DT_EACH (input, g->model->inputs, root) {
        uint32_t holder = nodes[*input].holder;
        double loss_bytes = loss_of_keeping(g, holder);
        for (uint32_t k = 0; k < kept->count; k++)
            loss_bytes = kept->holders[k] == holder ? 0 : loss_bytes;
        if (loss_bytes == 0)
            continue;
        if (kept->count == MOST_ROOTS)
            return false;
        kept->holders[kept->count++] = holder;
        kept->loss_bytes += loss_bytes;
    }
    return true;
}

/* The latest comes first, so that all its readers in the drop are known. */
static uint32_t next_to_recompute(const greedy *g, const operands *kept)
{
    uint32_t latest = DT_NONE;
    for (uint32_t k = 0; k < kept->count; k++) {
        uint32_t root = g->model->nodes[kept->holders[k]].root;
        bool has_copy = g->sketch->position[g->model->forward_count + root] != DT_NONE;
        if ((g->model->nodes[root].is_open || g->choice[root]) && !has_copy &&
            (latest == DT_NONE || root > latest))
            latest = root;
    }
    return latest;
}

/* Recomputes further and further back from a saved tensor, for as long as that could beat `best`.
 */
static void consider(const greedy *g, uint32_t saved, drop *best)
{
    drop it;
    operands kept;
    it.count = kept.count = 0;
    kept.loss_bytes = 0;
    double price = 1;
    for (uint32_t root = saved; root != DT_NONE && it.count < MOST_ROOTS;
         root = next_to_recompute(g, &kept)) {
        const dt_recompute_node *node = &g->model->nodes[root];
        price += g->prices[node->link] * (double)node->time_ns;
        if (price >= best->price_per_byte * g->gain[saved] || !recompute_operand(g, root, &kept))
            return;
        it.roots[it.count++] = root;
        double gain_bytes = g->gain[saved] - kept.loss_bytes;
        it.price_per_byte = gain_bytes > 0 ? price / gain_bytes : INFINITY;
        if (it.price_per_byte < best->price_per_byte)
            *best = it;
    }
}

/* Of equal drops the earliest wins, since its tensor is held the longest. */
static void drop_all(greedy *g)
{
    for (bool is_sketched = false; !g->arena.failed;) {
        if (!is_sketched)
            dt_sketch_choice(g->sketch, g->choice);
        find_gains(g);
        drop best = {.price_per_byte = INFINITY};
        for (uint32_t i = 0; i < g->model->forward_count; i++)
            if (g->gain[i] > 0 && g->model->nodes[i].is_open && !g->choice[i] && !g->is_refused[i])
                consider(g, i, &best);
        if (best.count == 0)
            return;
        is_sketched = try_flipping(g, best.roots, best.count, true) && g->trial[best.roots[0]];
        if (is_sketched)
            accept_trial(g);
        else
            g->is_refused[best.roots[0]] = true;
    }
}

/* Saves a recomputed tensor again wherever that lowers the peak, or leaves it and holds no more. A
 * chain of recomputed sums, for example, ties every layer to the ones before it. Only a copy that
 * other copies read, or that is live at the peak, can matter. Returns whether the peak fell. */
static bool save_again(greedy *g)
{
    const dt_recompute_model *model = g->model;
    uint32_t count = model->forward_count;
    int64_t before_bytes = g->peak_bytes;
    bool *is_candidate = DT_NEW(&g->arena, bool, count);
    dt_sketch_choice(g->sketch, g->choice);
    int64_t saved_bytes = g->sketch->saved_bytes;
    for (uint32_t i = 0; is_candidate && i < count; i++)
        is_candidate[model->nodes[i].root] |=
            g->sketch->position[count + i] != DT_NONE &&
            (g->sketch->position[count + i] <= g->sketch->peak_position ||
             g->moves->moves.count == 1);
    for (uint32_t i = 0; i < count && !g->arena.failed; i++) {
        if (!is_candidate[i] || !g->choice[i] || !model->nodes[i].is_open ||
            !try_flipping(g, &i, 1, false) ||
            (g->sketch->peak_bytes == g->peak_bytes && g->sketch->saved_bytes > saved_bytes))
            continue;
        saved_bytes = g->sketch->saved_bytes;
        accept_trial(g);
    }
    return g->peak_bytes < before_bytes;
}

static void make_moves(greedy *g)
{
    const dt_recompute_model *model = g->model;
    uint32_t count = model->forward_count;
    for (uint32_t i = 0; i < count; i++) {
        g->forward_end[i] = i;
        DT_EACH (input, model->inputs, i)
            g->forward_end[model->nodes[*input].holder] = i;
    }
    memcpy(g->choice, model->given, count * sizeof(bool));
    memcpy(g->trial, model->given, count * sizeof(bool));
    dt_sketch_choice(g->sketch, g->trial);
    accept_trial(g);
    (void)save_again(g);
    for (int round = 0; round < MOST_ROUNDS; round++) {
        drop_all(g);
        if (!save_again(g))
            return;
        memset(g->is_refused, 0, count * sizeof(bool));
    }
}

dt_status dt_recompute_moves_find(dt_sketch *sketch, dt_recompute_moves *moves, dt_error *err)
{
    uint32_t count = sketch->model->forward_count;
    greedy g = {.model = sketch->model, .sketch = sketch, .moves = moves};
    g.choice = DT_NEW(&g.arena, bool, count);
    g.trial = DT_NEW(&g.arena, bool, count);
    g.is_refused = DT_NEW(&g.arena, bool, count);
    g.gain = DT_NEW(&g.arena, double, count);
    g.forward_end = DT_NEW(&g.arena, uint32_t, count);
    g.first_use = DT_NEW(&g.arena, uint32_t, count);
    if (!g.arena.failed)
        make_moves(&g);
    bool has_failed = g.arena.failed;
    dt_arena_free(&g.arena);
    return has_failed ? DT_NO_MEMORY(err) : DT_OK;
}

void dt_recompute_moves_free(dt_recompute_moves *moves)
{
    free(moves->moves.items);
    free(moves->flipped.items);
}

/* The dearest of the first `count` moves that freed no more than there is to spare, and that is
 * cheaper than `tried`, or as dear and earlier. NULL if there is none. */
static const dt_recompute_move *next_to_undo(const dt_recompute_move *all, size_t count,
                                             int64_t spare_bytes, const dt_recompute_move *tried)
{
    const dt_recompute_move *dearest = NULL;
    for (const dt_recompute_move *it = all + 1; it < all + count; it++)
        if (it->price > 0 && it[-1].peak_bytes - it->peak_bytes <= spare_bytes &&
            (!tried || it->price < tried->price || (it->price == tried->price && it < tried)) &&
            (!dearest || it->price >= dearest->price))
            dearest = it;
    return dearest;
}

void dt_recompute_moves_choose(const dt_recompute_moves *moves, int64_t target_bytes,
                               dt_sketch *sketch, bool *choice, bool *trial)
{
    size_t size = sketch->model->forward_count * sizeof(bool);
    const dt_recompute_move *all = moves->moves.items;
    target_bytes = dt_max(target_bytes, all[moves->moves.count - 1].peak_bytes);
    memcpy(choice, sketch->model->given, size);
    size_t count = 0;
    do {
        for (uint32_t k = 0; k < all[count].count; k++)
            choice[moves->flipped.items[all[count].first + k]] ^= true;
    } while (all[count++].peak_bytes > target_bytes);
    dt_sketch_choice(sketch, choice);
    dt_sketch kept = *sketch;
    double prices[DT_LINK_COUNT];
    set_prices(moves->overlap, kept.busy_ns, prices);
    const dt_recompute_move *move = NULL;
    for (int tries = 0; tries < MOST_UNDOINGS; tries++) {
        if (!(move = next_to_undo(all, count, target_bytes - kept.peak_bytes, move)))
            return;
        memcpy(trial, choice, size);
        for (uint32_t k = 0; k < move->count; k++)
            trial[moves->flipped.items[move->first + k]] = false;
        dt_sketch_choice(sketch, trial);
        if (sketch->peak_bytes > target_bytes || !keeps_rules(sketch, kept.collectives) ||
            price_of_change(prices, kept.busy_ns, sketch->busy_ns) >= 0)
            continue;
        memcpy(choice, trial, size);
        kept = *sketch;
    }
}
