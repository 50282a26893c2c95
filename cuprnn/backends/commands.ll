; Runs one segment of a command list. `commands.py` lays out the tables, in words of 64 bits.

%Term = type { i64*, i64, i64, i64, i64 }  ; *word = (*word & keep) + constant + factor * values[variable]
%Call = type { i64, i64, [16 x i64] }      ; the function, the bits of its status that count, its arguments
%Segment = type { %Term*, %Term*, %Call*, %Call* }  ; where each table starts and ends

; The caller removes the arguments in every ABI, so a function may take fewer.
%Function = type i32 (i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64)

; Returns null, or the call that failed. Its status then stands in place of the bits that count.
define %Call* @run(%Segment* %at, i64* %values) {
start:
  %segment = load %Segment, %Segment* %at
  %first_term = extractvalue %Segment %segment, 0
  %terms_end = extractvalue %Segment %segment, 1
  %first_call = extractvalue %Segment %segment, 2
  %calls_end = extractvalue %Segment %segment, 3
  br label %terms
terms:
  %this_term = phi %Term* [%first_term, %start], [%next_term, %patch]
  %is_patched = icmp eq %Term* %this_term, %terms_end
  br i1 %is_patched, label %calls, label %patch
patch:
  %term = load %Term, %Term* %this_term
  %word = extractvalue %Term %term, 0
  %keep = extractvalue %Term %term, 1
  %constant = extractvalue %Term %term, 2
  %factor = extractvalue %Term %term, 3
  %variable = extractvalue %Term %term, 4
  %place = getelementptr i64, i64* %values, i64 %variable
  %value = load i64, i64* %place, align 1
  %old = load i64, i64* %word
  %kept = and i64 %old, %keep
  %product = mul i64 %factor, %value
  %added = add i64 %constant, %product
  %new = add i64 %kept, %added
  store i64 %new, i64* %word
  %next_term = getelementptr %Term, %Term* %this_term, i64 1
  br label %terms
calls:
  %this_call = phi %Call* [%first_call, %terms], [%next_call, %invoke]
  %is_done = icmp eq %Call* %this_call, %calls_end
  br i1 %is_done, label %done, label %invoke
invoke:
  %call = load %Call, %Call* %this_call
  %address = extractvalue %Call %call, 0
  %bits = extractvalue %Call %call, 1
  %a = extractvalue %Call %call, 2, 0
  %b = extractvalue %Call %call, 2, 1
  %c = extractvalue %Call %call, 2, 2
  %d = extractvalue %Call %call, 2, 3
  %e = extractvalue %Call %call, 2, 4
  %f = extractvalue %Call %call, 2, 5
  %g = extractvalue %Call %call, 2, 6
  %h = extractvalue %Call %call, 2, 7
  %i = extractvalue %Call %call, 2, 8
  %j = extractvalue %Call %call, 2, 9
  %k = extractvalue %Call %call, 2, 10
  %l = extractvalue %Call %call, 2, 11
  %m = extractvalue %Call %call, 2, 12
  %n = extractvalue %Call %call, 2, 13
  %o = extractvalue %Call %call, 2, 14
  %p = extractvalue %Call %call, 2, 15
  %function = inttoptr i64 %address to %Function*
  %result = call i32 %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g, i64 %h,
                               i64 %i, i64 %j, i64 %k, i64 %l, i64 %m, i64 %n, i64 %o, i64 %p)
  %wide = zext i32 %result to i64
  %status = and i64 %wide, %bits
  %next_call = getelementptr %Call, %Call* %this_call, i64 1
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %calls, label %failed
failed:
  %report = getelementptr %Call, %Call* %this_call, i64 0, i32 1
  store i64 %status, i64* %report
  ret %Call* %this_call
done:
  ret %Call* null
}
