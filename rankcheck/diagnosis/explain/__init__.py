"""From a finding to words and advice."""
