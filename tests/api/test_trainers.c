/* The expected rules and settings are from the trainers' sources. tests/bench/trainers.py gives the
 * settings to the trainers themselves. */
#include "api/trainers/trainer.h"
#include "tests/estimator/runs.h"

enum { SEED_COUNT = 300 };

#define SMALL "layers=8 hidden=256 ffn=512 heads=8 vocab=1024 seq_len=128 "
#define LATENT "kv_lora_rank=64 qk_nope_head_dim=32 qk_rope_head_dim=16 v_head_dim=32 "
#define MEGATRON DT_TRAINER_MEGATRON, SMALL "framework=megatron "
#define TORCHTITAN DT_TRAINER_TORCHTITAN, SMALL
#define TRAIN_STEP DT_TRAINER_TRAIN_STEP, SMALL

/* Each run is refused, and with the remedy's fields it is accepted. */
static const struct {
    dt_trainer trainer;
    const char *run, *blamed, *remedy;
} refusals[] = {
    {MEGATRON "framework=fsdp2", "framework fsdp2", "framework=megatron"},
    {MEGATRON "pp=2 schedule=gpipe", "schedule gpipe", "pp=1"},
    {MEGATRON "recompute=selective-op", "recompute selective-op", "recompute=attention"},
    {MEGATRON "recompute=selective-layer", "recompute selective-layer", "recompute=full"},
    {MEGATRON "kernels=compiled", "kernels compiled", "kernels=fused"},
    {MEGATRON "dp_shard=2 zero=3 pp=2", "zero 3", "pp=1"},
    {MEGATRON "dp_shard=2 zero=1 optimizer=momentum", "optimizer momentum", "zero=0"},
    {MEGATRON "reduce_precision=fp16", "reduce_precision fp16", "precision=fp16"},
    {MEGATRON "cp=2 cp_exchange=all-to-all seq_len=126", "seq_len 126", "seq_len=124"},
    {MEGATRON "cp=2 attention=unfused", "attention unfused", "cp=1"},
    {MEGATRON LATENT "attention=flash2", "attention flash2", "v_head_dim=48"},
    {MEGATRON LATENT "tp=2 async_tp=1", "async_tp true", "async_tp=0"},
    {MEGATRON "experts=4 tp=2 sequence_parallel=0", "sequence_parallel false", "experts=0"},
    {MEGATRON "experts=4 tp=2 bias=1", "expert_tp 2", "ep=2 expert_tp=1"},
    {MEGATRON "experts=4 ep=4 dp_shard=2 dp_replicate=2", "ep 4", "ep=2"},
    {TORCHTITAN "dp_shard=2 zero=1", "zero 1", "zero=2"},
    {TORCHTITAN "dp_replicate=2 zero=1", "zero 1", "zero=0"},
    {TORCHTITAN "cp=2 cp_exchange=all-to-all zero=0", "zero 0", "zero=3"},
    {TORCHTITAN "cp=2", "cp_exchange ring", "cp_exchange=all-to-all"},
    {TORCHTITAN "pp=2 tied=1", "pp 2", "tied=0"},
    {TORCHTITAN "pp=4 global_batch=3", "pp 4", "virtual_stages=2"},
    {TORCHTITAN "experts=4 tp=2 dp_shard=2 ep=2", "expert_tp 2", "expert_tp=1"},
    {TORCHTITAN "experts=4 tp=4 ep=2 expert_tp=1", "ep 2", "ep=4"},
    {TORCHTITAN "experts=4 ep=4 dp_shard=2 dp_replicate=2", "ep 4", "ep=2"},
    {TORCHTITAN "recompute=selective-op", "recompute selective-op", "recompute=full"},
    {TORCHTITAN "pp=2 recompute=full recompute_layers=3", "recompute_layers 3", "pp=4"},
    {TORCHTITAN "kernels=compiled", "kernels compiled", "kernels=fused"},
    {TORCHTITAN "attention=unfused", "attention unfused", "attention=cudnn"},
    {TORCHTITAN "precision=fp8", "precision fp8", "precision=bf16"},
    {TORCHTITAN "reduce_precision=fp16", "reduce_precision fp16", "reduce_precision=bf16"},
    {TORCHTITAN "optimizer=sgd", "optimizer sgd", "optimizer=adam"},
    {TRAIN_STEP "gpus=131072", "gpus 131072", "gpus=65536"},
    {TRAIN_STEP "cp=2", "cp 2", "cp=1"},
    {TRAIN_STEP "dp_shard=2 zero=1", "zero 1", "zero=0"},
    {TRAIN_STEP "pp=2 schedule=gpipe", "schedule gpipe", "schedule=1f1b"},
    {TRAIN_STEP "tp=2 async_tp=1", "async_tp true", "async_tp=0"},
    {TRAIN_STEP "experts=4 tp=2 dp_shard=2 ep=2", "ep 2", "tp=1"},
    {TRAIN_STEP "experts=4 ep=4 dp_shard=2 dp_replicate=2", "ep 4", "zero=0"},
    {TRAIN_STEP "pp=2 recompute_layers=1", "recompute_layers 1", "pp=1"},
    {TRAIN_STEP "recompute=attention", "recompute attention", "recompute=selective-layer"},
    {TRAIN_STEP "kernels=fused", "kernels fused", "kernels=compiled"},
    {TRAIN_STEP "loss=fused", "loss fused", "kernels=compiled"},
    {TRAIN_STEP "precision=fp16", "precision fp16", "precision=bf16"},
    {TRAIN_STEP "reduce_precision=bf16", "reduce_precision bf16", "reduce_precision=fp32"},
};

START_TEST(a_refusal_names_the_field_at_fault)
{
    const dt_trainer trainer = refusals[_i].trainer;
    const test_run refused = make_run(refusals[_i].run);
    char text[512];
    (void)snprintf(text, sizeof text, "%s cannot run %s: ", dt_trainer_names[trainer],
                   refusals[_i].blamed);
    dt_error err;
    ck_assert_int_eq(dt_trainer_check(trainer, &refused.run, NULL), DT_ERR_INPUT);
    ck_assert_int_eq(dt_trainer_check(trainer, &refused.run, &err), DT_ERR_INPUT);
    ck_assert_msg(strstr(err.message, text), "%s", err.message);

    (void)snprintf(text, sizeof text, "%s %s", refusals[_i].run, refusals[_i].remedy);
    const test_run mended = make_run(text);
    assert_ok(dt_trainer_check(trainer, &mended.run, &err), err);
}
END_TEST

static dt_trainer_settings settings_of(dt_trainer trainer, const char *run, const char *path,
                                       dt_arena *arena)
{
    const test_run it = make_run(run);
    dt_trainer_settings settings;
    dt_error err;
    assert_ok(dt_trainer_settings_make(trainer,
                                       (dt_settings_request){&it.run, path, INT64_C(1) << 30},
                                       arena, &settings, &err),
              err);
    return settings;
}

static const struct {
    dt_trainer trainer;
    const char *run, *part;
} parts[] = {
    {MEGATRON "pp=2", "--pipeline-model-parallel-layout 'Et*4|t*4L' \\\n"},
    {MEGATRON "pp=4 virtual_stages=2", "'Et|(t|)*6,tL'"},
    {MEGATRON "pp=3 virtual_stages=2 layers=14 first_stage_layers=0 last_stage_layers=0",
     "'E|(t*4|)*2,(t*3|)*2,L'"},
    {MEGATRON "recompute=full", "--recompute-method uniform --recompute-num-layers 1 "},
    {MEGATRON "recompute=full recompute_layers=3", "-method block --recompute-num-layers 3 "},
    {MEGATRON "dp_shard=4 dp_replicate=3", "--num-distributed-optimizer-instances 3 "},
    {MEGATRON "dp_replicate=3 zero=1", "--use-distributed-optimizer \\\n--seq-length"},
    {MEGATRON "dp_shard=2 zero=2", "--data-parallel-sharding-strategy optim_grads \\"},
    {MEGATRON "precision=fp16 reduce_precision=fp32", "--fp16 --accumulate-allreduce-grads-in"},
    {TORCHTITAN "pp=2 layers=2 first_stage_layers=0",
     "[\"tok_embeddings\"],\n        [\"layers.0\", \"layers.1\", \"norm\", \"lm_head\"],\n"},
    {TORCHTITAN "pp=2 virtual_stages=2 schedule=gpipe",
     "schedule=\"LoopedBFS\",\n    pipeline_parallel_module"},
    {TORCHTITAN "microbatch=2 global_batch=6", "_dp_rank = 2 * 128\n"},
    {TRAIN_STEP "pp=2 dp_replicate=3 dp_shard=4 tp=2", "(2, 3, 4, 2)"},
    {TRAIN_STEP "pp=2 dp_replicate=3 dp_shard=8 experts=4 ep=4", "(2, 3, 2, 4)"},
    {TRAIN_STEP "dp_replicate=8 zero=0 experts=4 ep=4", "(1, 2, 1, 4)"},
};

START_TEST(the_settings_hold_the_layout)
{
    dt_arena arena = {0};
    const char *text = settings_of(parts[_i].trainer, parts[_i].run, NULL, &arena).text;
    ck_assert_msg(strstr(text, parts[_i].part), "%s", text);
    dt_arena_free(&arena);
}
END_TEST

static const struct {
    const char *path, *literal;
} paths[] = {
    {"a\"b\\c\n\xc2\x9b\xc3\xa9", "csv=\"a\\\"b\\\\c\\x0a\\x9b\xc3\xa9\",\n"},
    {"caf\xe9", "csv=\"caf\\udce9\",\n"},
};

START_TEST(a_path_stays_text_in_python)
{
    dt_arena arena = {0};
    const char *text = settings_of(TORCHTITAN "pp=2", paths[_i].path, &arena).text;
    ck_assert_msg(strstr(text, paths[_i].literal), "%s", text);
    dt_arena_free(&arena);
}
END_TEST

START_TEST(only_a_pipeline_of_torchtitans_has_a_schedule_file)
{
    dt_arena arena = {0};
    ck_assert_str_eq(settings_of(TORCHTITAN "pp=2 global_batch=3", "s.csv", &arena).schedule_csv,
                     "0F0,0F1,0B0,0F2,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n");
    ck_assert_ptr_null(settings_of(TORCHTITAN "pp=2", NULL, &arena).schedule_csv);
    ck_assert_ptr_null(settings_of(TORCHTITAN "pp=1", "s.csv", &arena).schedule_csv);
    ck_assert_ptr_null(settings_of(MEGATRON "pp=2", "s.csv", &arena).schedule_csv);
    dt_arena_free(&arena);
}
END_TEST

/* Few random runs would pass a check, so the choices that Megatron lacks are replaced. */
START_TEST(megatrons_text_is_its_arguments)
{
    int accepted = 0;
    for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
        test_run it = random_run(seed);
        it.run.kernels = DT_HAND_FUSED;
        it.run.optimizer = DT_ADAM;
        dt_arena arena = {0};
        dt_trainer_settings settings = {.text = ""};
        const dt_status status = dt_trainer_settings_make(
            DT_TRAINER_MEGATRON, (dt_settings_request){.run = &it.run}, &arena, &settings, NULL);
        expect(&it, status == dt_trainer_check(DT_TRAINER_MEGATRON, &it.run, NULL));
        accepted += status == DT_OK;
        const char *rest = settings.text;
        for (uint32_t k = 0; k < settings.argument_count; k++) {
            const size_t length = strlen(settings.arguments[k]);
            expect(&it, strncmp(rest, settings.arguments[k], length) == 0);
            rest += length + strspn(rest + length, "' \\\n");
        }
        expect(&it, *rest == '\0');
        dt_arena_free(&arena);
    }
    ck_assert_int_ge(accepted, 10);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("trainers");
    ADD_ROWS(tcase, a_refusal_names_the_field_at_fault, refusals);
    ADD_ROWS(tcase, the_settings_hold_the_layout, parts);
    ADD_ROWS(tcase, a_path_stays_text_in_python, paths);
    tcase_add_test(tcase, only_a_pipeline_of_torchtitans_has_a_schedule_file);
    tcase_add_test(tcase, megatrons_text_is_its_arguments);
    return suite_of("trainers", tcase);
}
