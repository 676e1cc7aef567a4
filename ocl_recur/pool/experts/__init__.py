"""The experts: small online models that correct the concepts' mixture."""
