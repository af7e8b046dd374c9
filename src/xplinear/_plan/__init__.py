"""Every rule and refusal, once for all libraries. The outcome is a plan, which is cached."""
