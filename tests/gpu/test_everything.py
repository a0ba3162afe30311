"""The tests that take a `device`, again on the GPU."""

# ruff: noqa: F403
from integrations.test_pipelines import (  # noqa: F401
    both,
    folders,
    test_a_built_pipeline_and_components_shared_through_from_pipe,
    test_lora_tiling_and_a_step_cache_afterwards,
    test_pipelines_equal_the_plain_ones,
)
from integrations.test_transformers import (  # noqa: F401
    saved,
    test_architectures_run_and_save_as_the_plain_model_does,
    test_generate,
    test_resizing_embeddings_and_training_with_checkpointing,
    test_saving_over_the_folder_that_it_streams_from,
)
from runtime.test_experts import *
from runtime.test_failures import *
from runtime.test_fused import *
from runtime.test_ordinary import *
from runtime.test_random_use import *
from runtime.test_streaming import *
from runtime.test_training import *
from runtime.test_turns import *
