"""The fixed limits on one request, each well above normal use. Configurable limits are in `config`."""

MAX_JSON_NODES = 200_000  # Objects, arrays and keys in a body.
MAX_N = 128
MAX_CHOICES = 1024  # Prompts times `n`, times the candidates of a method that forks.
MAX_INPUT_SIZE = 2**23  # Prompt tokens, `logit_bias` entries and schema bytes, summed over all sequences.
MAX_RESPONSE_ENTRIES = 2**20  # Tokens and their top logprobs, summed over all choices.
LARGE_BODY_BYTES = 128 * 2**10  # A larger body is processed in a separate pool, and counts as buffered.
LARGE_RESPONSE_ENTRIES = 2**16
MAX_BUFFERED_BODIES = 16  # The large bodies in progress may total this many times `max_body_bytes`.
MAX_MESSAGES = 10_000
MAX_DOCUMENTS = 1024
MAX_STOP_STRINGS = 128
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASED_TOKENS = 4096
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_TOOL_CALLS = 32  # In one output.
MAX_SCHEMA_BYTES = 2**20  # Of a response format, or of all the tools together.
MAX_SCHEMA_BRANCHES = 1000  # Optional properties of one object, or alternatives of one anyOf or oneOf.
MAX_SCHEMA_DEPTH = 64  # Levels of JSON. A nested object takes two.
MAX_TOKENIZE_LENGTH = 1_000_000  # Characters to /tokenize, or tokens to /detokenize.
MAX_DETOKENIZED_BYTES = 16 * 2**20
MAX_LOGIT_LENS_POSITIONS = 64  # The response has a logit for each of them in every layer.
MAX_UNREAD_TOKENS = 32_768  # The maximum backlog of a stream.
MAX_STALL_SECONDS = 120  # The timeout for a connection that accepts no data.
