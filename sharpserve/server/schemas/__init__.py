"""The request bodies. Responses are plain dictionaries, which `outputs` builds."""
