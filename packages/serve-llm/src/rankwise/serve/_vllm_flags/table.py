"""Every flag of `vllm serve` 0.36, and older ones that are still in scripts, by outcome.

`name` is a switch, `name=` takes a value and `name=...` several. After the `=` of a flag that is
LACKING come the values that ask for nothing.
"""

DONE = """
    model= config= tokenizer= tokenizer-revision= revision= download-dir= hf-token= hf-overrides=
    rope-scaling= rope-theta= trust-remote-code dtype= device= seed= load-format= max-model-len=
    enforce-eager generation-config= override-generation-config= chat-template= reasoning-parser=
    structured-outputs-config= tensor-parallel-size= pipeline-parallel-size= block-size=
    distributed-executor-backend= gpu-memory-utilization= device-memory-utilization=
    kv-cache-memory-bytes= enable-prefix-caching enable-chunked-prefill max-num-seqs=
    max-num-batched-tokens= quantization= enable-expert-parallel enable-lora max-loras=
    max-lora-rank= lora-modules=... runner= convert= task= pooler-config= override-pooler-config=
    data-parallel-size= data-parallel-backend= speculative-config= spec-method= spec-model=
    spec-tokens= speculative-model= num-speculative-tokens= ngram-prompt-lookup-max=
    ngram-prompt-lookup-min=
    host= port= api-key=... allowed-origins=... allowed-methods=... allowed-headers=...
    allow-credentials ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers=
    root-path= enable-auto-tool-choice tool-call-parser= default-chat-template-kwargs=
    exclude-tools-when-tool-choice-none return-tokens-as-token-ids
    uvicorn-log-level= disable-access-log-for-endpoints=... disable-frontend-multiprocessing
"""
# Done by the server, and of no meaning to `LLM` and the other commands.
DONE_IN_SERVER = """
    served-model-name=... shutdown-timeout= max-num-queued-reqs= log-level= disable-log-stats
    disable-log-requests disable-uvicorn-access-log enable-force-include-usage
"""
ALWAYS_ON = "enable-prompt-tokens-details enable-request-id-headers"

# By the reason that the warning gives.
MEANINGLESS = {
    "Rankwise picks its own kernels, and compiles no model": """
        attention-backend= attention-config= compilation-config= optimization-level= kernel-config=
        performance-mode= cudagraph-capture-sizes=... max-cudagraph-capture-size= ir-op-priority=
        cuda-graph-sizes=... max-seq-len-to-capture= enable-flashinfer-autotune monokernel
        linear-backend= sparse-indexer-topk-backend= use-fp64-gumbel disable-cascade-attn
        disable-custom-all-reduce additional-config= override-attention-dtype=
    """,
    "it tunes vLLM's scheduler": """
        max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold= watermark=
        long-prefill-token-threshold-adaptive pp-microbatch-min-tokens= scheduler-reserve-full-isl
        prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight= stream-interval=
        prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold=
        async-scheduling async-scheduling-depth= num-scheduler-steps= multi-step-stream-outputs
        scheduler-delay-factor= max-num-partial-prefills= max-long-partial-prefills=
        num-lookahead-slots= disable-async-output-proc enable-batch-sharded-sampling enable-dbo
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
    """,
    "a preempted sequence is recomputed, and never swapped out": "swap-space= preemption-mode=",
    "it tunes vLLM's KV cache": """
        enable-extensible-kv-cache num-gpu-blocks-override= prefix-caching-hash-algo=
        prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill
        swa-bounded-replay disable-hybrid-kv-cache-manager use-v2-block-manager
        enable-cumem-allocator
    """,
    "it tunes vLLM's loader": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= model-loader-extra-config=
        safetensors-prefetch-block-size= ignore-patterns=... use-tqdm-on-load pt-load-map-location=
        release-weight-page-cache shuffle-safetensors-files max-parallel-loading-workers=
    """,
    "Rankwise starts, places and watches its processes in its own way": """
        master-addr= master-port= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        numa-bind numa-bind-nodes=... numa-bind-cpus=... enable-shm-tensor-arena watchdog-config=
        enable-fault-tolerance fault-tolerance-config= api-server-count= renderer-num-workers=
        tokenizer-pool-size= tokenizer-pool-type= tokenizer-pool-extra-config= worker-use-ray
        engine-use-ray fail-on-environ-validation
    """,
    "experts stay on the ranks that load them, and need no all-to-all": """
        enable-ep-weight-filter all2all-backend= all2all-timeout-seconds=
        enable-elastic-ep elastic-ep-max-dp-size= enable-eplb eplb-config= moe-backend= enable-hc-sp
        expert-placement-strategy=
    """,
    "it is for kinds of model that are not supported": """
        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-philox-rounds=
        enable-mamba-cache-stochastic-rounding mamba-cache-dtype= mamba-ssm-cache-dtype=
        mamba-block-size= enable-mamba-shared-prefix-checkpoint replayssm-buffer-len= use-replayssm
        gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= engram-config= cohere-format=
        cohere-is-reasoning-model enable-flash-late-interaction
    """,
    "only text is served, and no media are fetched": """
        allowed-local-media-path= allowed-media-domains=... language-model-only limit-mm-per-prompt=
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= interleave-mm-strings
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-every-wrap skip-mm-profiling video-pruning-rate= mm-tensor-ipc=
        video-pruning-method= mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize
        disable-chunked-mm-input encoder-cache-size= trust-request-mm-kwargs mm-tensor-refs-config=
        disable-mm-preprocessor-cache
    """,
    "Rankwise stores, splits and computes adapters in its own way": """
        lora-dtype= max-cpu-loras= fully-sharded-loras lora-split-k-reduction=
        specialize-active-lora
    """,
    "it is for kinds of adapter that are refused when they load": """
        max-expert-lora-rank= enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-tower-connector-lora enable-lora-embedding-modules lora-extra-vocab-size=
        max-lora-cls-labels=
    """,
    "replicas talk only to the frontend, which starts and watches them": """
        data-parallel-address= data-parallel-rpc-port= data-parallel-supervisor-port=
        data-parallel-coordinator-startup-timeout-seconds= disable-nccl-for-dp-synchronization
        dp-sync-interval= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold=
    """,
    "it tunes a feature that is off": """
        lora-target-modules=... sleep-mode-backend=
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... enable-nccl-comm-suspend
        allow-deprecated-quantization kv-cache-dtype-skip-layers=... calculate-kv-scales
        dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        kv-offloading-backend= offload-backend=
        cpu-offload-params=... offload-num-in-group= offload-prefetch-step= offload-params=...
        max-num-inflight-kv-loads= max-async-kv-loads-per-step= per-request-spec-decode-metrics=
        headless-client-handshake-address= endpoint-plugin-stop-timeout= collect-detailed-traces=...
    """,
    "llguidance makes all structured output": """
        guided-decoding-backend= guided-decoding-disable-fallback
    """,
    "Rankwise has its own limits, and refuses a request that is past them": """
        max-logprobs= max-num-queued-tokens= max-tokenize-tokens=
    """,
    "--reasoning-parser is enough": "enable-reasoning",
    "prompts and outputs are never logged": """
        enable-log-requests enable-log-outputs enable-log-deltas max-log-len=
    """,
    "the log and the metrics have one form": """
        logging-config= log-config-file= log-error-stack aggregate-engine-logging kv-cache-metrics
        enable-logging-iteration-details show-hidden-metrics-for-version= kv-cache-metrics-sample=
        custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics jit-monitor-mode=
        jit-monitor-verbose
    """,
    "it tunes vLLM's HTTP server": """
        disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size=
        h11-max-header-count= sse-keep-alive-interval= fingerprint-mode= fingerprint-value=
    """,
}

# By what the refusal says that Rankwise lacks.
LACKING = {
    "quantisation at load other than --quantization q8_0 and q4_0": "quantization-config=",
    "a KV cache of another type than --dtype gives": "kv-cache-dtype=auto",
    "prompt adapters, and adapters for media": """
        default-mm-loras= enable-prompt-adapter prompt-adapters=...
    """,
    "replicas that are started or balanced one by one (--data-parallel-size starts all)": """
        data-parallel-size-local=1 data-parallel-rank=0 data-parallel-hybrid-lb
        data-parallel-start-rank=0 data-parallel-external-lb data-parallel-multi-port-external-lb
    """,
    "context parallelism": "decode-context-parallel-size=1 prefill-context-parallel-size=1",
    "a command for each node (join the nodes with Ray, and set RAY_ADDRESS)": """
        nnodes=1 node-rank=0 headless
    """,
    "a flag that picks GPUs (set CUDA_VISIBLE_DEVICES)": "device-ids=",
    "offloading of weights or KV cache": """
        cpu-offload-gb=0 offload-group-size=0 kv-offloading-size=0
    """,
    "disaggregated serving, and caches or weights shared between servers": """
        kv-transfer-config= kv-events-config= ec-transfer-config= ec-events-config= tokens-only
        ec-manager-config= model-share-config= enable-scale-out
    """,
    "vLLM's weight transfer (see --weights-key)": "weight-transfer-config=",
    "sleep mode and process checkpoints": "enable-sleep-mode checkpoint-prepare-on-startup",
    "diffusion models": "diffusion-config=",
    "embeddings or media as input": "enable-prompt-embeds enable-mm-embeds mm-encoder-only",
    "other formats of config and tokenizer than transformers'": """
        tokenizer-mode=auto|hf|slow config-format=auto|hf
    """,
    "serving without a tokenizer": "skip-tokenizer-init",
    "a config or code from elsewhere than the weights": "hf-config-path= code-revision=",
    "a switch for the sliding window": "disable-sliding-window",
    "plugins and custom classes": """
        model-impl=auto|vllm|transformers model-class-overrides= logits-processors=... middleware=
        logits-processor-pattern= io-processor-plugin= reasoning-parser-plugin= tool-parser-plugin=
        worker-cls=auto worker-extension-cls= scheduler-cls=
    """,
    "priority scheduling": "scheduling-policy=fcfs",
    "other outputs than tokens and their raw logprobs": """
        logprobs-mode=raw_logprobs enable-return-routed-experts return-sampling-mask
        aux-output-config= enable-per-request-metrics
    """,
    "server-wide token masks, watermarks and replays": """
        masked-token-ids=... watermark-config= enable-trace-replay
    """,
    "options for grammars": """
        guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties
        tool-strict-level=auto
    """,
    "server-wide settings for reasoning": """
        reasoning-config= reasoning-effort-map= anthropic-disabled-thinking-effort=auto
    """,
    "other ways to build a chat's prompt and reply": """
        chat-template-content-format=auto|string chat-template-config= trust-request-chat-template
        response-role=assistant enable-prompt-token-ids
    """,
    "tools that run on the server": "tool-server=",
    "gRPC and Unix sockets": "grpc grpc-port= uds=",
    "reloading of certificates": "enable-ssl-refresh",
    "the routes /load and /tokenizer_info": """
        enable-server-load-tracking enable-tokenizer-info-endpoint
    """,
    "tracing and profiling": """
        otlp-traces-endpoint= profiler-config= enable-layerwise-nvtx-tracing ray-workers-use-nsight
    """,
}

SHORT = {
    "-q": "quantization",
    "-n": "nnodes",
    "-r": "node-rank",
    "-O": "optimization-level",
    "-ep": "enable-expert-parallel",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpl": "data-parallel-size-local",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpb": "data-parallel-backend",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-sc": "speculative-config",
    "-dc": "diffusion-config",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-asc": "api-server-count",
}
