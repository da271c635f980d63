"""Asks the hub one question before loading from it, since its clients retry each file for 23 s when it is down."""

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.record import recorder


def hub_answers(name: str, file: str, repo_type: str) -> bool:
    """Returns whether the hub gives any verdict on the file; "not found" is one, and a lasting rate limit is not."""
    url = hf_hub_url(name, file, repo_type=repo_type)
    try:
        with recorder.busy(), retrying_rate_limits():
            get_hf_file_metadata(url, timeout=10)
    except HfHubHTTPError as error:
        return error.response.status_code < 500 and error.response.status_code != 429
    except Exception:  # the HTTP library, and so the class of a network fault, changes between the client's versions
        return False
    return True
