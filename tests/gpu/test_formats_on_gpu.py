"""The tests of packed weights and other formats that take a `device`, again on the GPU."""

# ruff: noqa: F401
from formats.test_pickled import test_quantized_subclasses_and_modules_stream, test_strides_shared_storage_and_nesting
from integrations.test_formats import (
    test_bin_folders_and_storage_dtype,
    test_experts_are_read_on_demand_from_packed_weights,
    test_fp8_folders,
    test_gguf_language_models_equal_those_of_transformers,
)
from quantization.test_packed import (
    test_a_block_may_write_to_its_packed_weight,
    test_edits_casts_copies_and_removal_of_packed_weights,
    test_every_fp8_code_is_widened_right,
    test_gguf_types_equal_the_gguf_package,
    test_lora_has_its_full_effect_and_comes_off_exactly,
    test_only_packed_bytes_are_moved,
    test_packed_weights_give_the_same_result_in_every_tier_and_stay_packed,
    test_scaled_fp8_checkpoints,
    test_storage_dtypes_spare_what_they_should,
)
