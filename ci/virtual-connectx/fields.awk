# Lists the structures of mlx5_ifc.h and their members, as macro calls for fields.c.
function bare(type) { sub(/^mlx5_ifc_/, "", type); sub(/_bits$/, "", type); return type }

/^(struct|union) mlx5_ifc_[A-Za-z0-9_]+_bits *\{/ {
  kind = $1; name = $2; sub(/\{/, "", name); name = bare(name)
  print "WHOLE(" kind ", " name ")"
  next
}
/^\}/ { name = "" }
name == "" { next }

# Members of inner structures are indented further, and arrays without a size have no place to print.
!/^\t[a-z]/ || /\{/ || /\[\]/ || /reserved/ { next }
$1 == "u8" { member = $2; sub(/[[;].*/, "", member); print "FIELD(" kind ", " name ", " member ", 0)" }
$1 == "struct" || $1 == "union" {
  member = $3; sub(/[[;].*/, "", member)
  if (member != "") print "FIELD(" kind ", " name ", " member ", \"" bare($2) "\")"
}
