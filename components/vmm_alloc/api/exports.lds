{
  global: mmgp_*;
  local: *;
};
