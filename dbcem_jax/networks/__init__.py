"""Networks, observation statistics, and the policy that combines them."""
