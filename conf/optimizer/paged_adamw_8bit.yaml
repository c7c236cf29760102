# The same, with moments that a full GPU pages out to the host.
name: paged_adamw_8bit
