/* A problem in one line, for a failure's message. Defaults are left out. */
#include <stdio.h>

#include "harness/problem.h"
#include "harness/runner.h"

void note_side(const char *name, const side *s, int batch) {
    static const char *const forms[] = {"", "/padded", "/packed", "/packed-used"};
    static const char *const hints[] = {"", "/hint", "/low-hint", "/high-hint"};
    enum { SHOWN = 8 };
    char lengths[SHOWN * 12 + 4];
    int used = snprintf(lengths, sizeof lengths, "%d", side_length(s, 0));
    for (int b = 1; s->lengths && b < batch && b < SHOWN; b++)
        used += snprintf(lengths + used, sizeof lengths - (size_t)used, ",%d", s->lengths[b]);
    note("%s=%s%s%s%s%s%s%s", name, lengths, s->lengths && batch > SHOWN ? ",..." : "", forms[s->form],
         hints[s->hint], s->slots ? "/slots" : "", s->left_padding ? "/left-padded" : "",
         s->two_tables ? "/two-tables" : "");
    if (s->spare) note("spare=%d", s->spare);
    if (s->page_size) note("page=%d", s->page_size);
}

void note_operand(const char *name, const operand *o) {
    static const char *const scales[] = {"", "*host", "*device", "*head", "*group", "*block"};
    note("%s=%s%s%s%s%.0d", name, fovea_dtype_name(o->dtype), o->order ? "/" : "",
         o->order ? layout_name(o->order) : "", scales[o->scale], o->scale == BLOCK_SCALE ? o->block : 0);
}

static void note_pattern(const char *name, const pattern *m) {
    if (!m->dtype) return;
    note("%s=%s[%c%c%c%c%+d]/%s/%d%%%s%.0d", name, fovea_dtype_name(m->dtype),
         m->broadcast & OVER_BATCH ? '1' : 'b', m->broadcast & OVER_QUERIES ? '1' : 'q',
         m->broadcast & OVER_HEADS ? '1' : 'h', m->broadcast & OVER_KEYS ? '1' : 'k', m->extra,
         layout_name(m->order), m->hidden_share, m->tile ? "/tile" : "", m->tile);
}

static void note_if(bool present, const char *word) {
    if (present) note("%s", word);
}

static void note_lists(const problem *p) {
    static const char *const heads[] = {"", "/kv-heads", "/heads"};
    const list_options *o = &p->lists;
    if (!o->key_block) return;
    note("lists=%dx%d*%d%s/%s/%d%%bad/%d%%repeated", o->query_block, o->key_block, o->width, heads[o->heads],
         layout_name(o->order), o->bad_share, o->repeated_share);
    if (o->broadcast) note("broadcast=%d", o->broadcast);
    if (o->counts) note("counts%s%.0d", o->counts_broadcast ? "/broadcast=" : "", o->counts_broadcast);
    note_if(p->flags & FOVEA_WHOLE_CACHE, "whole-cache");
}

void note_second_cache(const problem *p) {
    note_side("second-keys", &p->keys, p->batch);
    note_operand("k", &p->k);
    note_operand("v", &p->v);
    note_lists(p);
}

void note_problem(const problem *p) {
    static const char *const storages[] = {
        "", "fused-qkv", "interleaved-qkv", "interleaved-kv", "broadcast-kv", "v-in-k"};
    static const char *const ranges[] = {"", "row-ends", "row-starts", "row-ranges", "documents"};
    clear_notes();
    note("batch=%d heads=%d:%d dim=%d:%d", p->batch, p->heads, p->kv_heads, p->dim, p->dim_v);
    note_side("queries", &p->queries, p->batch);
    note_side("keys", &p->keys, p->batch);
    const operand *operands[] = {&p->q, &p->k, &p->v, &p->out};
    const char *names[] = {"q", "k", "v", "out"};
    for (int i = 0; i < 4; i++) {
        const operand *o = operands[i];
        if (i == 0 || o->dtype != p->q.dtype || o->order || o->scale) note_operand(names[i], o);
    }
    note_if(p->stored, storages[p->stored]);
    note_if(p->q_v, "q_v");
    if (p->q_gain != 1) note("gain=%g", p->q_gain);

    note_if(p->flags & FOVEA_CAUSAL, "causal");
    note_if(p->flags & FOVEA_TOP_LEFT, "top-left");
    if (p->flags & FOVEA_HAS_WINDOW_LEFT || p->window_left) note("left=%lld", (long long)p->window_left);
    if (p->flags & FOVEA_HAS_WINDOW_RIGHT || p->window_right) note("right=%lld", (long long)p->window_right);
    if (p->chunk) note("chunk=%lld", (long long)p->chunk);
    note_if(p->ranges, ranges[p->ranges]);
    note_pattern(p->flags & FOVEA_TREE_MASK ? "tree" : "mask", &p->mask);
    note_pattern("bias", &p->bias);
    note_lists(p);
    if (p->flags & FOVEA_HAS_SCALE || p->scale != 0) note("scale=%g", p->scale);
    if (p->softcap != 0) note("softcap=%g", p->softcap);
    note_if(p->alibi, "alibi");
    note_if(p->sinks, "sinks");
    if (p->dropout != 0) note("dropout=%g", p->dropout);

    note_if(p->no_lse, "no-lse");
    note_if(p->flags & FOVEA_LSE_WITHOUT_SINK, "lse-without-sink");
    note_if(p->row_max, "row-max");
    note_if(p->flags & FOVEA_KEEP_PADDING, "keep-padding");
    note_if(p->flags & FOVEA_BATCH_INVARIANT, "invariant");
    note_if(p->flags & FOVEA_CHECK, "check");
    if (p->splits) note("splits=%d", p->splits);
    if (p->sm_margin) note("margin=%d", p->sm_margin);
}
